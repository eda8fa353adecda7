#include "metrics.h"

#include <algorithm>
#include <limits>
#include <span>
#include <sstream>

namespace server {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();
constexpr std::array kLatencyBounds{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,  0.25,
                                    0.5,   1.0,    2.5,   5.0,  10.0,  30.0, 60.0, kUnbounded};
constexpr std::array kRowBounds{1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, kUnbounded};

std::string label(const std::string& name, const std::string& value) {
  std::string text = name + "=\"";
  for (const char each : value) {
    text += each == '\n' ? "\\n" : each == '"' || each == '\\' ? std::string{'\\', each} : std::string{each};
  }
  return text + '"';
}

class Page {
 public:
  explicit Page(const std::string& model) : model_(label("model", model)) { text_.precision(15); }

  void start(const std::string& name, const char* type, const char* help) {
    name_ = "cleave_" + name;
    text_ << "# HELP " << name_ << " " << help << "\n# TYPE " << name_ << " " << type << "\n";
  }

  void add(auto value, const std::string& labels = "", const char* suffix = "") {
    text_ << name_ << suffix << "{" << model_ << (labels.empty() ? "" : ",") << labels << "} " << value << "\n";
  }

  /// `counts` has how often each value was seen.
  void add_histogram(std::span<const double> bounds, const std::map<double, std::int64_t>& counts, double sum) {
    std::int64_t so_far = 0;
    auto next = counts.begin();
    for (const double bound : bounds) {
      for (; next != counts.end() && next->first <= bound; ++next) {
        so_far += next->second;
      }
      add(so_far, label("le", bound == kUnbounded ? "+Inf" : c10::str(bound)), "_bucket");
    }
    add(sum, "", "_sum");
    add(so_far, "", "_count");
  }

  [[nodiscard]] std::string text() const { return text_.str(); }

 private:
  std::string model_;
  std::string name_;
  std::ostringstream text_;
};

void add_queues(const std::vector<const cleave::Pipeline*>& pipelines, std::int64_t waiting, Page& page) {
  std::int64_t in_flight = 0;
  std::map<double, std::int64_t> batches;
  double rows = 0;
  for (const cleave::Pipeline* pipeline : pipelines) {
    const cleave::QueueCounters own = pipeline->queue_counters();
    waiting += own.waiting;
    in_flight += own.in_flight;
    for (const auto& [size, count] : own.batches) {
      batches[static_cast<double>(size)] += count;
      rows += static_cast<double>(size * count);
    }
  }
  page.start("queued_requests", "gauge", "The requests that wait to start.");
  page.add(waiting);
  page.start("batches_in_flight", "gauge", "The batches that have started, and are not done.");
  page.add(in_flight);
  page.start("batch_rows", "histogram", "The rows of each batch that has started.");
  page.add_histogram(kRowBounds, batches, rows);
}

void add_devices(const std::vector<const cleave::Pipeline*>& pipelines, Page& page) {
  std::map<std::string, cleave::DeviceCounters> devices;
  for (const cleave::Pipeline* pipeline : pipelines) {
    for (cleave::DeviceCounters own : pipeline->device_counters()) {
      own.busy_seconds += devices[own.device].busy_seconds;
      devices[own.device] = own;
    }
  }
  page.start("device_planned_bytes", "gauge", "The plan's peak on each device.");
  for (const auto& [name, device] : devices) {
    page.add(device.planned_bytes, label("device", name));
  }
  page.start("device_used_bytes", "gauge", "What each device holds. For the host, what the process does.");
  for (const auto& [name, device] : devices) {
    if (device.used_bytes) {
      page.add(*device.used_bytes, label("device", name));
    }
  }
  page.start("device_busy_seconds_total", "counter", "The time that each device's worker has spent in stages.");
  for (const auto& [name, device] : devices) {
    page.add(device.busy_seconds, label("device", name));
  }
}

}  // namespace

void Metrics::note_request(const std::string& route, int status, double seconds) {
  const std::scoped_lock lock(mutex_);
  ++requests_[{route, status}];
  if (status == 200) {
    ++latencies_[*std::ranges::lower_bound(kLatencyBounds, seconds)];
    latency_sum_ += seconds;
  }
}

std::string Metrics::text(const std::vector<const cleave::Pipeline*>& pipelines, std::int64_t waiting) const {
  Page page(model_);
  {
    const std::scoped_lock lock(mutex_);
    page.start("requests_total", "counter", "The requests that have been answered, by their route and status.");
    for (const auto& [kind, count] : requests_) {
      page.add(count, label("route", kind.first) + "," + label("status", std::to_string(kind.second)));
    }
    page.start("request_seconds", "histogram", "The time from a request to its whole answer, if that was a success.");
    page.add_histogram(kLatencyBounds, latencies_, latency_sum_);
  }
  add_queues(pipelines, waiting, page);
  add_devices(pipelines, page);
  return page.text();
}

}  // namespace server
