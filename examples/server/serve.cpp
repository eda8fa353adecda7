// Serves a split module over KServe's v2 protocol, through a pipeline. docs/serving.md describes it.
//
//   serve split.pt --input FP32:-1x3x224x224

#include <httplib.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "service.h"

namespace server {
namespace {

using httplib::Request;
using httplib::Response;

constexpr const char* kHeadLength = "Inference-Header-Content-Length";
constexpr const char* kModel = "/v2/models/([^/]+)(?:/versions/1)?";

std::atomic<bool> is_ending = false;

struct Options {
  std::string model;
  std::vector<std::string> inputs;
  std::string name = "model";
  std::string host = "127.0.0.1";
  int port = 8000;
  std::size_t max_body = std::size_t{64} << 20;
  int max_queue = 128;
  cleave::PipelineOptions pipeline;
};

std::string text_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void reply(Response& response, const Json& json) {
  response.set_content(text_of(json), "application/json");
}

/// Runs a handler, and turns what it throws into a reply.
template <class Work>
void answer(Response& response, const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    const auto* const refusal = dynamic_cast<const Refusal*>(&error);
    response.status = refusal == nullptr ? 500 : refusal->status;
    reply(response, {{"error", error.what()}});
  }
  if (response.status == 503) {  // The pipeline has failed for good.
    is_ending = true;
  }
}

void check_model(const Request& request, const Service& service) {
  if (request.matches[1] != service.name()) {
    throw Refusal(404, "there is no such model; this server has " + service.name());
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

void add_routes(httplib::Server& http, Service& service, const Options& options) {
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
      check_model(request, service);
      if (request.matches[2].matched && is_ending) {
        throw Refusal(503, "the server is ending");
      }
      reply(response,
            request.matches[2].matched ? Json{{"name", service.name()}, {"ready", true}} : service.metadata());
    });
  });
  http.Post(std::string(kModel) + "/infer",
            [&](const Request& request, Response& response, const httplib::ContentReader& read) {
              answer(response, [&] {
                const std::string body = read_body(request, read, options.max_body, response);
                check_model(request, service);
                infer(service, request, body, response);
              });
            });
  http.set_error_handler([&](const Request& /*request*/, Response& response) {
    if (response.body.empty()) {
      const std::string other = response.status == 404 ? "there is no such path" : "the request is malformed";
      reply(response, {{"error", response.status == 413 ? too_long(options.max_body).what() : other}});
    }
  });
}

void listen(cleave::Pipeline& pipeline, const Options& options) {
  Service service(pipeline, options.name, options.inputs, options.max_queue);
  httplib::Server http;
  // A connection takes a thread. Those to spare answer health checks, and refuse requests while the queue is full.
  http.new_task_queue = [&] { return new httplib::ThreadPool(pipeline.in_flight() + options.max_queue + 32); };
  http.set_payload_max_length(options.max_body).set_keep_alive_max_count(1000).set_tcp_nodelay(true);
  // By default, a second server could take the same port unnoticed.
  http.set_socket_options([](int socket) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  add_routes(http, service, options);
  const int port = options.port == 0                               ? http.bind_to_any_port(options.host)
                   : http.bind_to_port(options.host, options.port) ? options.port
                                                                   : -1;
  if (port < 0) {
    throw std::runtime_error("cannot listen on " + options.host + ":" + std::to_string(options.port) +
                             "; choose another --port");
  }
  std::cout << "listening on " << options.host << ":" << port << "\n" << std::flush;
  // Once stopped, it returns when the requests under way have their answers.
  const std::future<bool> listening = std::async(std::launch::async, [&] { return http.listen_after_bind(); });
  for (bool stopped = false; listening.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout;) {
    if (is_ending && http.is_running() && !std::exchange(stopped, true)) {
      http.stop();
      if (listening.wait_for(std::chrono::duration<double>(options.pipeline.timeout)) == std::future_status::timeout) {
        pipeline.cancel();
        // The cancelled requests get their answers. A client that is still sending could hold its thread for ever.
        if (listening.wait_for(std::chrono::seconds(1)) == std::future_status::timeout) {
          std::_Exit(0);
        }
      }
    }
  }
}

int serve(int count, char** arguments) {
  Options options;
  CLI::App app("Serves a split TorchScript module over KServe's v2 protocol.");
  app.option_defaults()->always_capture_default();
  app.add_option("model", options.model, "A file from cleave split")->required();
  app.add_option("--input", options.inputs, "One for each argument, with -1 for any size: FP32:-1x3x224x224")
      ->allow_extra_args(false)
      ->required();
  app.add_option("--name", options.name, "The model's name in the protocol");
  app.add_option("--host", options.host, "The address to listen on. There is no authentication");
  app.add_option("--port", options.port, "0 takes any that is free")->check(CLI::Range(0, 65535));
  app.add_option("--max-body", options.max_body, "The most bytes in a request")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  app.add_option("--max-queue", options.max_queue, "The most requests that wait for the pipeline")
      ->check(CLI::Range(0, 4096));
  app.add_option("--in-flight", options.pipeline.in_flight, "The most requests in the pipeline")
      ->check(CLI::Range(1, 4096));
  app.add_option("--timeout", options.pipeline.timeout, "Seconds after which a rank or a stage counts as stalled");
  CLI11_PARSE(app, count, arguments);

  cleave::Pipeline pipeline(options.model, options.pipeline);
  // The other ranks take no notice, and end when rank 0 has answered all that it took.
  for (const int signal : {SIGTERM, SIGINT}) {
    std::signal(signal, [](int /*signal*/) { is_ending = true; });
  }
  if (pipeline.rank() == 0) {
    listen(pipeline, options);
  }
  pipeline.close();
  return 0;
}

}  // namespace
}  // namespace server

int main(int count, char** arguments) {
  try {
    return server::serve(count, arguments);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
  }
  return 1;
}
