#include "workload.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <queue>
#include <unordered_map>

#include "support/fail.h"

namespace cleave::bench {
namespace {

using Json = nlohmann::json;

struct FileNode {
  std::int64_t id = 0;
  double size = 0;
  Seconds on_accelerator = 0;
  Seconds on_host = 0;
  bool supported = true;
  GroupId group = kNone<GroupId>;
};

struct FileEdge {
  std::int64_t source = 0;
  std::int64_t target = 0;
  Seconds cost = 0;
};

struct File {
  std::vector<FileNode> nodes;
  std::vector<FileEdge> edges;  ///< After `parse`, their ends are places in `nodes`.
  std::size_t accelerators = 0;
  std::size_t hosts = 0;
  double capacity = 0;
};

/// Takes the numbers of the document, and of the objects in its arrays `nodes` and `edges`, as they stream by.
class Reader : public Json::json_sax_t {
 public:
  File file;

  bool key(std::string& key) override {
    (depth_ == 1 ? section_ : key_) = key;
    return true;
  }
  bool start_object(std::size_t /*size*/) override {
    if (++depth_ == 3 && section_ == "nodes") {
      file.nodes.emplace_back();
    } else if (depth_ == 3 && section_ == "edges") {
      file.edges.emplace_back();
    }
    return true;
  }
  bool start_array(std::size_t /*size*/) override { return ++depth_ > 0; }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool boolean(bool value) override { return number(value ? 1 : 0); }
  bool number_integer(std::int64_t value) override { return number(static_cast<double>(value)); }
  bool number_unsigned(std::uint64_t value) override { return number(static_cast<double>(value)); }
  bool number_float(double value, const std::string& /*text*/) override { return number(value); }
  bool string(std::string& text) override {
    return key_ != "colorClass" ||
           number(-1 - static_cast<double>(names_.try_emplace(text, names_.size()).first->second));
  }
  bool null() override { return true; }
  bool binary(Json::binary_t& /*bytes*/) override { return true; }
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
    fail("the workload is not valid JSON: {}", error.what());
  }

 private:
  bool number(double value) {
    if (depth_ == 1) {
      const auto count = static_cast<std::size_t>(std::clamp(value, 0.0, 1e6));
      file.accelerators = section_ == "maxFPGAs" ? count : file.accelerators;
      file.hosts = section_ == "maxCPUs" ? count : file.hosts;
      file.capacity = section_ == "maxSizePerFPGA" ? value : file.capacity;
    } else if (depth_ == 3 && section_ == "nodes" && !file.nodes.empty()) {
      read(file.nodes.back(), value);
    } else if (depth_ == 3 && section_ == "edges" && !file.edges.empty()) {
      FileEdge& edge = file.edges.back();
      edge.source = key_ == "sourceId" ? static_cast<std::int64_t>(value) : edge.source;
      edge.target = key_ == "destId" ? static_cast<std::int64_t>(value) : edge.target;
      edge.cost = key_ == "cost" ? value : edge.cost;
    }
    return true;
  }

  void read(FileNode& node, double value) {
    node.id = key_ == "id" ? static_cast<std::int64_t>(value) : node.id;
    node.size = key_ == "size" ? value : node.size;
    node.on_accelerator = key_ == "fpgaLatency" ? value : node.on_accelerator;
    node.on_host = key_ == "cpuLatency" ? value : node.on_host;
    node.supported = key_ == "supportedOnFpga" ? value != 0 : node.supported;
    if (key_ == "colorClass") {
      node.group = groups_.try_emplace(value, static_cast<GroupId>(groups_.size())).first->second;
    }
  }

  int depth_ = 0;
  std::string section_;
  std::string key_;
  std::unordered_map<double, GroupId> groups_;
  std::unordered_map<std::string, std::size_t> names_;
};

File parse(std::istream& stream) {
  Reader reader;
  Json::sax_parse(stream, &reader);
  File file = std::move(reader.file);
  std::ranges::sort(file.nodes, {}, &FileNode::id);
  if (const auto twice = std::ranges::adjacent_find(file.nodes, {}, &FileNode::id); twice != file.nodes.end()) {
    fail("the workload has two nodes with the id {}", twice->id);
  }
  for (FileEdge& edge : file.edges) {
    for (std::int64_t* end : {&edge.source, &edge.target}) {
      const auto found = std::ranges::lower_bound(file.nodes, *end, {}, &FileNode::id);
      if (found == file.nodes.end() || found->id != *end) {
        fail("an edge of the workload names the node {}, which does not exist", *end);
      }
      *end = found - file.nodes.begin();
    }
  }
  return file;
}

std::vector<std::size_t> topological_order(const File& file, const Rows<std::size_t, FileEdge>& outgoing) {
  std::vector<std::size_t> waiting(file.nodes.size());
  for (const FileEdge& edge : file.edges) {
    ++waiting[edge.target];
  }
  std::priority_queue<std::size_t, std::vector<std::size_t>, std::greater<>> ready;
  for (std::size_t node = 0; node < waiting.size(); ++node) {
    if (waiting[node] == 0) {
      ready.push(node);
    }
  }
  std::vector<std::size_t> order;
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const FileEdge& edge : outgoing[order.back()]) {
      if (--waiting[edge.target] == 0) {
        ready.push(edge.target);
      }
    }
  }
  if (order.size() < file.nodes.size()) {
    fail("the workload's edges form a cycle");
  }
  return order;
}

/// A tensor's `bytes` are the time that it takes to move, so the wires take one second a byte.
void add_devices(const File& file, std::size_t pool, Problem& problem) {
  const bool pooled = problem.objective == Objective::kLatency;
  const std::size_t hosts = pooled && file.hosts > 0 ? pool : file.hosts;
  if (file.accelerators + hosts == 0 || file.accelerators + hosts > kMostDevices) {
    fail("the workload has {} devices, and the planner takes 1 to {}", file.accelerators + hosts, kMostDevices);
  }
  for (std::size_t i = 0; i < file.accelerators; ++i) {
    problem.devices.add(
        {.capacity = static_cast<Bytes>(std::min(file.capacity, 1e18)), .one_stage = true, .send_per_byte = 1});
  }
  for (std::size_t i = 0; i < hosts; ++i) {
    problem.devices.add({.column = 1, .one_stage = !pooled});
  }
  for (std::size_t pair = 0; pair < problem.devices.size() * problem.devices.size(); ++pair) {
    problem.link_costs.push_back({.per_byte = pair % problem.devices.size() < file.accelerators ? 1.0 : 0.0});
  }
}

}  // namespace

Workload read_workload(std::istream& stream, Objective objective, std::size_t pool) {
  const File file = parse(stream);
  const Rows<std::size_t, FileEdge> outgoing(file.nodes.size(), [&](const auto& add) {
    for (const FileEdge& edge : file.edges) {
      add(edge.source, edge);
    }
  });
  const std::vector<std::size_t> order = topological_order(file, outgoing);

  Workload workload;
  workload.accelerators = file.accelerators;
  Problem& problem = workload.problem;
  problem.objective = objective;
  problem.times.resize(2);
  add_devices(file, pool, problem);
  const DeviceSet all = ~(DeviceSet().set() << problem.devices.size());
  std::vector<NodeId> id_of(order.size());
  for (const std::size_t at : order) {
    const FileNode& node = file.nodes[at];
    id_of[at] = problem.nodes.add({.load = {static_cast<Bytes>(std::ceil(node.size))},
                                   .least = {static_cast<Bytes>(node.size)},
                                   .allowed = node.supported ? all : all & (all << file.accelerators),
                                   .group = node.group});
    problem.times[0].add(node.on_accelerator);
    problem.times[1].add(node.on_host);
    workload.ids.add(node.id);
  }
  std::vector<NodeId> readers;
  for (const std::size_t at : order) {
    readers.clear();
    for (const FileEdge& edge : outgoing[at]) {
      readers.push_back(id_of[edge.target]);
    }
    if (!readers.empty()) {
      problem.tensors.add({id_of[at], outgoing[at].back().cost});
      problem.readers.add_row(readers);
    }
  }
  problem.connect();
  return workload;
}

}  // namespace cleave::bench
