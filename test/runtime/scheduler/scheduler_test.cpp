#include "runtime/executor/scheduler.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <latch>
#include <random>

#include "helpers/errors.h"

namespace cleave::test {
namespace {

constexpr Duration kLong{60};

using Work = std::function<void(std::int64_t request, std::size_t segment, std::size_t replica)>;

class Scripted final : public Job {
 public:
  explicit Scripted(Work work) : work_(std::move(work)) {}
  void run(std::int64_t request, std::size_t segment, std::size_t replica) override {
    work_(request, segment, replica);
  }
  void cancel(const std::exception_ptr& /*error*/) override { ++cancelled; }

  std::atomic<int> cancelled = 0;

 private:
  Work work_;
};

void no_preparation(std::size_t /*worker*/) {}

/// The segments that are in turn follow all before them, and so does the last.
std::vector<SegmentRule> random_duties(std::mt19937& random) {
  std::vector<SegmentRule> rules(2 + (random() % 8));
  for (std::size_t segment = 1; segment < rules.size(); ++segment) {
    SegmentRule& rule = rules[segment];
    rule.in_turn = random() % 4 == 0;
    for (std::size_t earlier = 0; earlier < segment; ++earlier) {
      if (earlier == 0 || rule.in_turn || segment + 1 == rules.size() || random() % 3 == 0) {
        rule.after.push_back(earlier);
      }
    }
    rule.workers = random() % 3 == 0 ? std::vector<std::size_t>{0, 3} : std::vector<std::size_t>{random() % 3};
  }
  return rules;
}

// What the segments share is not atomic, so that ThreadSanitizer reports any order which the scheduler does not keep.
TEST(Scheduler, KeepsOrderTurnsAndItsLimitUnderSeveralSubmitters) {
  constexpr std::size_t kSubmitters = 3;
  constexpr std::size_t kEach = 40;
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937 random(seed);
    const std::vector<SegmentRule> rules = random_duties(random);
    const std::int64_t limit = 1 + (random() % 6);
    std::vector<std::vector<int>> runs(kSubmitters * kEach, std::vector<int>(rules.size()));
    std::vector<std::int64_t> turns;
    std::array<std::int64_t, 4> by_worker{};
    std::atomic<std::int64_t> under_way = 0;
    const Work work = [&](std::int64_t request, std::size_t segment, std::size_t replica) {
      EXPECT_TRUE(
          std::ranges::all_of(rules[segment].after, [&](std::size_t earlier) { return runs[request][earlier] == 1; }));
      ++runs[request][segment];
      if (segment == 0) {
        EXPECT_LE(++under_way, limit);
        return;
      }
      ++by_worker.at(rules[segment].workers[replica]);
      if (rules[segment].in_turn) {
        turns.push_back(request);
      }
      under_way -= segment + 1 == rules.size() ? 1 : 0;
    };
    Scheduler scheduler(rules, limit, no_preparation);
    {
      std::vector<std::jthread> submitters(kSubmitters);
      std::ranges::generate(submitters, [&] {
        return std::jthread([&] {
          for (std::size_t i = 0; i < kEach; ++i) {
            scheduler.submit(std::make_shared<Scripted>(work));
            EXPECT_LE(scheduler.counters().back()[0].queued, limit);
          }
        });
      });
    }
    ASSERT_TRUE(scheduler.drain(kLong));
    EXPECT_EQ(runs, std::vector(runs.size(), std::vector(rules.size(), 1)));
    EXPECT_TRUE(std::ranges::is_sorted(turns));
    const std::vector<Counters> last = scheduler.counters().back();
    EXPECT_EQ(last[0].requests, runs.size() / last.size());
  }
}

TEST(Scheduler, StepsOfTwoProcessesMeetThroughArrivals) {
  constexpr std::int64_t kRequests = 300;
  std::vector<std::int64_t> answers(kRequests);
  std::vector<std::int64_t> turns;
  Scheduler first({{}, {{0}, {}}, {{1}, {0}}}, 4, no_preparation);
  Scheduler second({{}, {{0}, {0, 1}, true}, {{1}, {}}}, 4, no_preparation);
  const Work on_second = [&](std::int64_t request, std::size_t /*segment*/, std::size_t /*replica*/) {
    turns.push_back(request);
    first.arrive(request, 1, nullptr, [&](Job& /*job*/) { answers[request] = request; });
  };
  const Work on_first = [&](std::int64_t request, std::size_t segment, std::size_t /*replica*/) {
    segment == 0 ? second.arrive(request, 0, std::make_shared<Scripted>(on_second), [](Job& /*job*/) {})
                 : void(answers[request] *= 2);
  };
  for (std::int64_t i = 0; i < kRequests; ++i) {
    first.submit(std::make_shared<Scripted>(on_first));
  }
  ASSERT_TRUE(first.drain(kLong) && second.drain(kLong));
  for (std::int64_t i = 0; i < kRequests; ++i) {
    EXPECT_TRUE(answers[i] == 2 * i && turns[i] == i) << i;
  }
}

TEST(Scheduler, StoppingAtAnyMomentEndsOrCancelsEachRequestAndWakesTheSubmitters) {
  for (int moment = 0; moment < 100; ++moment) {
    Scheduler scheduler({{}, {{0}, {0}}, {{1}, {1}}}, 3, no_preparation);
    std::latch reached(1);
    std::vector<std::pair<std::shared_ptr<Scripted>, std::shared_ptr<bool>>> taken;
    std::future<void> submitter = std::async(std::launch::async, [&] {
      while (true) {
        const auto ended = std::make_shared<bool>();
        const auto job =
            std::make_shared<Scripted>([&, ended](std::int64_t request, std::size_t segment, std::size_t /*replica*/) {
              *ended = segment == 2;
              reached.count_down(request == moment / 3 && std::cmp_equal(segment, moment % 3) ? 1 : 0);
            });
        scheduler.submit(job);
        taken.emplace_back(job, ended);
      }
    });
    reached.wait();
    scheduler.stop(std::make_exception_ptr(Error("enough")));
    EXPECT_TRUE(fails_with([&] { submitter.get(); }, {"enough"}));
    scheduler.join(kLong);
    EXPECT_TRUE(
        std::ranges::all_of(taken, [](const auto& each) { return each.first->cancelled == 1 || *each.second; }));
  }
}

TEST(Scheduler, AStepThatNeverEndsIsFoundAndLeftBehind) {
  std::promise<void> release;
  const auto job = std::make_shared<Scripted>(
      [gate = release.get_future().share()](std::int64_t /*request*/, std::size_t segment, std::size_t /*replica*/) {
        segment == 1 ? gate.wait() : void();
      });
  {
    Scheduler scheduler({{}, {{0}, {0}}}, 1, no_preparation);
    scheduler.submit(job);
    while (!scheduler.stalled(Duration(0.001))) {
      std::this_thread::yield();
    }
    EXPECT_EQ(scheduler.stalled(kLong), std::nullopt);
    EXPECT_FALSE(scheduler.drain(Duration(0.01)));
  }
  EXPECT_EQ(job->cancelled, 1);
  release.set_value();
  while (job.use_count() > 1) {
    std::this_thread::yield();
  }
}

TEST(Scheduler, AHelperDoesHandedWorkOneAtATimeAndPassesItsErrorsBack) {
  constexpr int kRequests = 200;
  int on_helper = 0;  // Not atomic, so that ThreadSanitizer reports any overlap.
  std::atomic<int> errors = 0;
  const auto job = std::make_shared<Scripted>([&](std::int64_t /*request*/, std::size_t segment, std::size_t) {
    if (segment == 1) {
      Scheduler::run_on(0, [&] { ++on_helper; });
      errors += fails_with([] { Scheduler::run_on(0, [] { throw Error("raised"); }); }, {"raised"}) ? 1 : 0;
    } else if (segment == 2) {
      ++on_helper;
    }
  });
  Scheduler scheduler({{}, {{0}, {1, 2, 3}, false, {0}}, {{1}, {0}}}, 4, no_preparation);
  for (int request = 0; request < kRequests; ++request) {
    scheduler.submit(job);
  }
  ASSERT_TRUE(scheduler.drain(kLong));
  EXPECT_EQ(on_helper, 2 * kRequests);
  EXPECT_EQ(errors, kRequests);
}

TEST(Scheduler, AStopEndsTheWaitForAHelperUnlessTheWorkHasStarted) {
  std::latch started(1);
  std::latch asking(2);
  std::latch refused(1);
  std::atomic<int> finished = 0;
  const auto job = std::make_shared<Scripted>([&](std::int64_t request, std::size_t segment, std::size_t) {
    if (segment == 1 && request == 0) {
      asking.count_down();
      Scheduler::run_on(0, [&] {
        started.count_down();
        refused.wait();
      });
      ++finished;
    } else if (segment == 1) {
      started.wait();
      asking.count_down();
      EXPECT_TRUE(fails_with([&] { Scheduler::run_on(0, [&] { ++finished; }); }, {"stopped"}));
      refused.count_down();
    }
  });
  Scheduler scheduler({{}, {{0}, {1, 2}, false, {0}}}, 2, no_preparation);
  scheduler.submit(job);
  scheduler.submit(job);
  asking.wait();
  scheduler.stop(std::make_exception_ptr(Error("stopped")));
  scheduler.join(kLong);
  EXPECT_EQ(finished, 1);
}

TEST(Scheduler, AWorkerThatCannotStartFailsTheConstructor) {
  const auto refuse_the_second = [](std::size_t worker) { worker == 1 ? throw Error("no such core") : void(); };
  EXPECT_TRUE(fails_with([&] { Scheduler({{}, {{0}, {0}}, {{1}, {1}}}, 1, refuse_the_second); }, {"no such core"}));
}

/// Notes the size of each group of requests that runs together.
class Gathered final : public Job {
 public:
  Gathered(std::vector<std::size_t>& sizes, std::latch& all_submitted) : sizes_(sizes), all_submitted_(all_submitted) {}
  void run(std::int64_t /*request*/, std::size_t segment, std::size_t /*replica*/) override {
    if (segment == 1) {
      all_submitted_.wait();
    } else if (segment == 2) {
      sizes_.push_back(1);
    }
  }
  void run_together(std::span<const std::pair<std::int64_t, Job*>> jobs, std::size_t /*segment*/) override {
    all_submitted_.wait();
    sizes_.push_back(jobs.size());
  }
  void cancel(const std::exception_ptr& /*error*/) override {}

 private:
  std::vector<std::size_t>& sizes_;
  std::latch& all_submitted_;
};

TEST(Scheduler, TakesWaitingRequestsTogetherUpToTheRulesLimit) {
  // One worker has both segments. It is held up in the first request's first one until all seven wait.
  std::vector<std::size_t> sizes;
  std::latch all_submitted(1);
  Scheduler scheduler({{}, {.after = {0}, .workers = {0}}, {.after = {0}, .workers = {0}, .together = 3}}, 7,
                      no_preparation);
  for (int request = 0; request < 7; ++request) {
    scheduler.submit(std::make_shared<Gathered>(sizes, all_submitted));
  }
  all_submitted.count_down();
  ASSERT_TRUE(scheduler.drain(kLong));
  EXPECT_EQ(sizes, (std::vector<std::size_t>{3, 3, 1}));
  EXPECT_EQ(scheduler.counters()[2][0].requests, 7);
}

}  // namespace
}  // namespace cleave::test
