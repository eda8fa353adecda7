#include "routes.h"

#include <charconv>

namespace server {
namespace {

using httplib::Request;
using httplib::Response;

constexpr const char* kHeadLength = "Inference-Header-Content-Length";
constexpr const char* kModel = "/v2/models/([^/]+)(?:/versions/1)?";

/// The status that the metrics have for a request whose client left before its end, as nginx's logs do.
constexpr int kClientLeft = 499;

std::string text_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void reply(Response& response, const Json& json) {
  response.set_content(text_of(json), "application/json");
}

/// Runs some work, and returns its status. If it throws, `refuse` gets the error to send.
int attempt(const std::function<int()>& work, const std::function<void(const Json&)>& refuse) {
  try {
    return work();
  } catch (const std::exception& error) {
    const auto* const refusal = dynamic_cast<const Refusal*>(&error);
    refuse({{"error", error.what()}});
    if (refusal != nullptr && refusal->status == 503) {
      is_ending = true;
    }
    return refusal == nullptr ? 500 : refusal->status;
  }
}

void answer(Response& response, const std::function<int()>& work) {
  response.status = attempt(work, [&](const Json& error) { reply(response, error); });
}

/// Returns what notes a request in the metrics, with its status and the time since now.
std::function<void(int)> start_clock(Site& site, const std::string& route) {
  return [&site, route, start = std::chrono::steady_clock::now()](int status) {
    site.metrics.note_request(route, status,
                              std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  };
}

void check_model(const Request& request, const Site& site) {
  if (request.matches[1] != site.name) {
    throw Refusal(404, "there is no such model; this server has " + site.name);
  }
}

Refusal too_long(std::size_t limit) {
  return {413, "the body has more than " + std::to_string(limit) + " bytes"};
}

std::string read_body(const Request& request, const httplib::ContentReader& read, std::size_t limit,
                      Response& response) {
  std::string body;
  bool is_too_long = false;
  const auto append = [&](const char* data, std::size_t size) {
    is_too_long = body.size() + size > limit;
    body.append(data, is_too_long ? 0 : size);
    return !is_too_long;
  };
  if (request.is_multipart_form_data() || !read(append)) {
    response.set_header("Connection", "close");  // The rest of the body is unread.
    throw is_too_long || response.status == 413 ? too_long(limit)
                                                : Refusal(400, "the body is cut off, compressed, or a form");
  }
  return body;
}

void infer(Service& service, const Request& request, std::string_view body, Response& response) {
  std::size_t length = body.size();
  if (request.has_header(kHeadLength)) {
    const std::string text = request.get_header_value(kHeadLength);
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), length);
    if (error != std::errc() || end != text.data() + text.size() || length > body.size()) {
      throw Refusal(400, std::string(kHeadLength) + " is no length within the body");
    }
  }
  const auto [head, binary] = service.infer(body.substr(0, length), body.substr(length));
  if (binary) {
    const std::string text = text_of(head);
    response.set_header(kHeadLength, std::to_string(text.size()));
    response.set_content(text + *binary, "application/octet-stream");
  } else {
    reply(response, head);
  }
}

/// Older versions of cpp-httplib cannot tell.
bool is_connected(const auto& request) {
  if constexpr (requires { request.is_connection_closed(); }) {
    return !request.is_connection_closed();
  } else {
    return true;
  }
}

Json tokens_answer(const Site& site, const Json& body, const std::vector<std::int64_t>& tokens) {
  Json json{{"model_name", site.name}, {"model_version", "1"}, {"output_ids", tokens}};
  if (body.contains("id")) {
    json["id"] = body["id"];
  }
  return json;
}

int generate_whole(const Site& site, Generator& generator, const Json& body, const Request& request,
                   Response& response) {
  const Generator::Request wish = generator.read(body);
  const Generator::Place place = generator.take_place();
  std::vector<std::int64_t> tokens;
  bool is_wanted = true;
  run_model([&] {
    generator.generate(
        wish, [&] { return is_wanted = is_connected(request); }, [&](std::int64_t token) { tokens.push_back(token); });
  });
  reply(response, tokens_answer(site, body, tokens));
  return is_wanted ? 200 : kClientLeft;
}

/// Sends each token as a server-sent event. An error after the first is an event too, as the status has gone out.
void generate_stream(const Site& site, Generator& generator, const Json& body, Response& response,
                     const std::function<void(int)>& note) {
  const Generator::Request wish = generator.read(body);
  response.set_chunked_content_provider(
      "text/event-stream; charset=utf-8", [&site, &generator, body, wish, note, place = generator.take_place()](
                                              std::size_t /*offset*/, httplib::DataSink& sink) {
        bool is_wanted = true;
        const auto send = [&](const Json& event) {
          const std::string text = "data: " + text_of(event) + "\n\n";
          is_wanted = is_wanted && sink.write(text.data(), text.size());
        };
        const auto work = [&] {
          run_model([&] {
            generator.generate(
                wish, [&] { return is_wanted = is_wanted && sink.is_writable(); },
                [&](std::int64_t token) { send(tokens_answer(site, body, {token})); });
          });
          return is_wanted ? 200 : kClientLeft;
        };
        note(attempt(work, send));
        sink.done();
        return is_wanted;
      });
}

}  // namespace

void add_common_routes(httplib::Server& http, Site& site) {
  http.Get("/v2/health/(live|ready)", [](const Request& request, Response& response) {
    const bool is_so = request.matches[1] == "live" || !is_ending;
    response.status = is_so ? 200 : 503;
    reply(response, {{request.matches[1].str(), is_so}});
  });
  http.Get("/v2/?", [](const Request& /*request*/, Response& response) {
    reply(response, {{"name", "cleave"}, {"version", "1"}, {"extensions", {"binary_tensor_data"}}});
  });
  http.Get(std::string(kModel) + "(/ready)?", [&](const Request& request, Response& response) {
    answer(response, [&] {
      check_model(request, site);
      if (request.matches[2].matched && is_ending) {
        throw Refusal(503, "the server is ending");
      }
      reply(response, request.matches[2].matched ? Json{{"name", site.name}, {"ready", true}} : site.metadata);
      return 200;
    });
  });
  http.Get("/metrics", [&](const Request& /*request*/, Response& response) {
    response.set_content(site.metrics.text({site.pipelines.begin(), site.pipelines.end()}, site.waiting()),
                         "text/plain; version=0.0.4; charset=utf-8");
  });
  http.set_error_handler([&](const Request& /*request*/, Response& response) {
    if (response.body.empty()) {
      const std::string other = response.status == 404 ? "there is no such path" : "the request is malformed";
      reply(response, {{"error", response.status == 413 ? too_long(site.max_body).what() : other}});
    }
  });
}

void add_infer_route(httplib::Server& http, Site& site, Service& service) {
  http.Post(std::string(kModel) + "/infer",
            [&](const Request& request, Response& response, const httplib::ContentReader& read) {
              const std::function<void(int)> note = start_clock(site, "infer");
              answer(response, [&] {
                const std::string body = read_body(request, read, site.max_body, response);
                check_model(request, site);
                infer(service, request, body, response);
                return 200;
              });
              note(response.status);
            });
}

void add_generate_routes(httplib::Server& http, Site& site, Generator& generator) {
  http.Post(std::string(kModel) + "/(generate|generate_stream)",
            [&](const Request& request, Response& response, const httplib::ContentReader& read) {
              const std::function<void(int)> note = start_clock(site, request.matches[2]);
              const bool streams = request.matches[2] == "generate_stream";
              answer(response, [&] {
                const std::string text = read_body(request, read, site.max_body, response);
                check_model(request, site);
                if (!streams) {
                  return generate_whole(site, generator, parse_request(text), request, response);
                }
                generate_stream(site, generator, parse_request(text), response, note);
                return 200;
              });
              if (!streams || response.status != 200) {  // A stream is noted when it ends.
                note(response.status);
              }
            });
}

}  // namespace server
