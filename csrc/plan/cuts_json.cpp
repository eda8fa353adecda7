#include "plan/cuts_json.h"

namespace cleave {
namespace {

Plan::Sharding::Reader read_reader(const JsonView& json) {
  json.allow_only({"node", "rule", "exact"});
  return {json["node"].text(), json["rule"].text(), json["exact"].text()};
}

Plan::Sharding read_sharding(const JsonView& json) {
  json.allow_only({"weight", "dim", "pieces", "readers"});
  return {json["weight"].text(), json["dim"].count(), json["pieces"].count(), list_of(read_reader)(json["readers"])};
}

Plan::Chunking::Member read_member(const JsonView& json) {
  json.allow_only({"node", "dims"});
  return {json["node"].text(), json["dims"].text()};
}

Plan::Chunking read_chunking(const JsonView& json) {
  json.allow_only({"rule", "exact", "pieces", "length", "on_caller", "nodes"});
  return {json["rule"].text(),    json["exact"].text(),     json["pieces"].count(),
          json["length"].count(), json["on_caller"].flag(), list_of(read_member)(json["nodes"])};
}

}  // namespace

Json write_cuts(const Plan::Cuts& cuts) {
  Json shards = Json::array();
  for (const Plan::Sharding& each : cuts.shards) {
    Json readers = Json::array();
    for (const Plan::Sharding::Reader& reader : each.readers) {
      readers.push_back({{"node", reader.node}, {"rule", reader.rule}, {"exact", reader.exact}});
    }
    shards.push_back({{"weight", each.weight}, {"dim", each.dim}, {"pieces", each.pieces}, {"readers", readers}});
  }
  Json chunks = Json::array();
  for (const Plan::Chunking& each : cuts.chunks) {
    Json nodes = Json::array();
    for (const Plan::Chunking::Member& member : each.nodes) {
      nodes.push_back({{"node", member.node}, {"dims", member.dims}});
    }
    chunks.push_back({{"rule", each.rule},
                      {"exact", each.exact},
                      {"pieces", each.pieces},
                      {"length", each.length},
                      {"on_caller", each.on_caller},
                      {"nodes", nodes}});
  }
  return {{"decomposed", cuts.decomposed}, {"shards", shards}, {"chunks", chunks}};
}

Plan::Cuts read_cuts(const JsonView& json) {
  Plan::Cuts cuts;
  Fields fields(json);
  fields.read("decomposed", cuts.decomposed, &JsonView::texts);
  fields.read("shards", cuts.shards, list_of(read_sharding));
  fields.read("chunks", cuts.chunks, list_of(read_chunking));
  fields.finish();
  return cuts;
}

}  // namespace cleave
