// Serves a split module over KServe's v2 protocol, through a pipeline. docs/serving.md describes it.
//
//   serve split.pt

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "routes.h"

namespace server {
namespace {

struct Options {
  std::string model;
  std::vector<std::string> inputs;
  std::string name = "model";
  std::string host = "127.0.0.1";
  int port = 8000;
  std::size_t max_body = std::size_t{64} << 20;
  int max_queue = 128;
  cleave::PipelineOptions pipeline{.max_batch = 0};
};

/// Answers until a signal or a failure. `most_pending` is how many requests may run or wait.
void listen(httplib::Server& http, Site& site, std::int64_t most_pending, const Options& options) {
  constexpr std::int64_t kMostThreads = 8192;
  // A connection takes a thread. Those to spare answer health checks, and refuse requests while the queue is full.
  http.new_task_queue = [&] { return new httplib::ThreadPool(std::min(most_pending, kMostThreads) + 32); };
  http.set_payload_max_length(options.max_body).set_keep_alive_max_count(1000).set_tcp_nodelay(true);
  // By default, a second server could take the same port unnoticed.
  http.set_socket_options([](int socket) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  add_common_routes(http, site);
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
        for (cleave::Pipeline* pipeline : site.pipelines) {
          pipeline->cancel();
        }
        // The cancelled requests get their answers. A client that is still sending could hold its thread for ever.
        if (listening.wait_for(std::chrono::seconds(1)) == std::future_status::timeout) {
          std::_Exit(0);
        }
      }
    }
  }
}

void catch_signals() {
  for (const int signal : {SIGTERM, SIGINT}) {
    std::signal(signal, [](int /*signal*/) { is_ending = true; });
  }
}

void serve_tensors(cleave::Pipeline& pipeline, const Options& options) {
  catch_signals();  // The other ranks take no notice, and end when rank 0 has answered all that it took.
  if (pipeline.rank() == 0) {
    Service service(pipeline, options.name, options.inputs, options.max_queue);
    Site site{options.name, options.max_body, service.metadata(), {&pipeline}, [&] { return service.waiting(); }};
    httplib::Server http;
    add_infer_route(http, site, service);
    listen(http, site, service.most_pending(), options);
  }
  pipeline.close();
}

void serve_tokens(const torch::jit::Module& decoder, const Options& options) {
  if (!options.inputs.empty() || options.pipeline.in_flight || options.pipeline.max_batch > 1) {
    throw std::runtime_error(
        "a decoder takes its inputs and its number of sequences from its plan; leave out --input, --in-flight and "
        "--max-batch");
  }
  Generator generator(decoder, options.pipeline, options.max_queue);
  catch_signals();
  const Json metadata{
      {"name", options.name},
      {"versions", {"1"}},
      {"platform", "pytorch_torchscript"},
      {"inputs", {describe({"input_ids", c10::kLong, {-1}})}},
      {"outputs", {describe({"output_ids", c10::kLong, {-1}})}},
      {"parameters", {{"max_length", generator.max_length()}, {"max_sequences", generator.most_sequences()}}}};
  Site site{options.name, options.max_body, metadata, generator.pipelines(), [&] { return generator.waiting(); }};
  httplib::Server http;
  add_generate_routes(http, site, generator);
  listen(http, site, generator.most_sequences() + options.max_queue, options);
  for (cleave::Pipeline* pipeline : site.pipelines) {
    pipeline->close();
  }
}

int serve(int count, char** arguments) {
  Options options;
  CLI::App app("Serves a split TorchScript module over KServe's v2 protocol.");
  app.option_defaults()->always_capture_default();
  app.add_option("model", options.model, "A file from cleave split, or a saved decoder")->required();
  app.add_option("--input", options.inputs, "In place of the plan's: one for each argument, as FP32:-1x3x224x224")
      ->allow_extra_args(false);
  app.add_option("--name", options.name, "The model's name in the protocol");
  app.add_option("--host", options.host, "The address to listen on. There is no authentication");
  app.add_option("--port", options.port, "0 takes any that is free")->check(CLI::Range(0, 65535));
  app.add_option("--max-body", options.max_body, "The most bytes in a request")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  app.add_option("--max-queue", options.max_queue, "The most requests that wait for the pipeline")
      ->check(CLI::Range(0, 4096));
  app.add_option("--in-flight", options.pipeline.in_flight, "The most batches in the pipeline")
      ->check(CLI::Range(1, 4096));
  app.add_option("--max-batch", options.pipeline.max_batch, "The most rows in a batch. 0: all that the plan holds")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--max-delay", options.pipeline.max_delay, "Seconds for which a request waits for others to join it");
  app.add_flag("--rows-are-independent", options.pipeline.rows_are_independent,
               "Batch a model without a proof that it treats rows apart");
  app.add_option("--timeout", options.pipeline.timeout, "Seconds after which a rank or a stage counts as stalled");
  CLI11_PARSE(app, count, arguments);

  if (const torch::jit::Module split = cleave::load_for_pipeline(options.model); Generator::is_decoder(split)) {
    serve_tokens(split, options);
  } else {
    cleave::Pipeline pipeline(split, options.pipeline);
    serve_tensors(pipeline, options);
  }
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
