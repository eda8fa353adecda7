#pragma once

#include <httplib.h>

#include "generator.h"
#include "metrics.h"
#include "service.h"

/// The paths of KServe's protocol, and Prometheus's.
namespace server {

/// Set by a signal, or when a pipeline has failed for good.
inline std::atomic<bool> is_ending = false;

/// What the routes of one model share.
struct Site {
  std::string name;
  std::size_t max_body;
  Json metadata;
  std::vector<cleave::Pipeline*> pipelines;
  std::function<std::int64_t()> waiting;  ///< The requests that are not in a pipeline yet.
  Metrics metrics{name};
};

/// Health, metadata, metrics, and the answer to any path that has no route.
void add_common_routes(httplib::Server& http, Site& site);
void add_infer_route(httplib::Server& http, Site& site, Service& service);
void add_generate_routes(httplib::Server& http, Site& site, Generator& generator);

}  // namespace server
