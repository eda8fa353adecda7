#include "runtime/executor/batcher.h"

#include <algorithm>
#include <future>
#include <random>

#include "helpers/errors.h"

namespace cleave::test {
namespace {

constexpr Duration kAges{60};

/// Its outcome is "done", or its error's text.
class Errand final : public Ticket {
 public:
  static std::shared_ptr<Errand> of(std::string kind, std::int64_t rows = 1, bool raises = false) {
    auto errand = std::make_shared<Errand>();
    errand->kind = std::move(kind);
    errand->rows = rows;
    errand->most_rows = 4;
    errand->raises = raises;
    return errand;
  }

  void fail(const std::exception_ptr& error) override {
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& thrown) {
      promise.set_value(thrown.what());  // A second answer would throw.
    }
  }

  bool raises = false;
  std::promise<std::string> promise;
  std::shared_future<std::string> outcome = promise.get_future();
};

Errand& errand_in(const Batch& batch, std::size_t at) {
  return dynamic_cast<Errand&>(*batch.members[at]);
}

void run_batch(Batcher& batcher, const std::shared_ptr<Batch>& batch) {
  bool raises = false;
  for (std::size_t at = 0; at < batch->members.size(); ++at) {
    raises = raises || errand_in(*batch, at).raises;
  }
  for (const std::size_t at :
       batcher.finish(batch, raises ? std::make_exception_ptr(std::runtime_error("raised")) : nullptr)) {
    errand_in(*batch, at).promise.set_value("done");
  }
}

/// A batcher whose batches end when the test says so.
struct ByHand {
  explicit ByHand(Batcher::Options options)
      : batcher(options, [this](const std::shared_ptr<Batch>& batch) {
          const std::scoped_lock lock(mutex);
          started.push_back(batch);
          changed.notify_all();
        }) {}

  std::shared_ptr<Errand> add(const std::string& kind, std::int64_t rows = 1, bool raises = false) {
    std::shared_ptr<Errand> errand = Errand::of(kind, rows, raises);
    EXPECT_TRUE(batcher.submit(errand, Duration()));
    return errand;
  }

  /// Waits for the oldest batch that has started and not ended.
  std::shared_ptr<Batch> next() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return !started.empty(); });
    std::shared_ptr<Batch> batch = std::move(started.front());
    started.pop_front();
    return batch;
  }

  /// Runs batches until none is left, and returns them as "a1 a2; b1".
  std::string run_all() {
    std::string text;
    while (batcher.counters().in_flight > 0) {
      const std::shared_ptr<Batch> batch = next();
      for (const std::shared_ptr<Ticket>& member : batch->members) {
        text += (text.empty()                       ? ""
                 : member == batch->members.front() ? "; "
                                                    : " ") +
                member->kind + std::to_string(member->rows);
      }
      run_batch(batcher, batch);
    }
    return text;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Batch>> started;
  Batcher batcher;
};

TEST(Batcher, ALoneRequestStartsAtOnceAndThoseThatWaitJoinByKindUpToTheirRows) {
  ByHand queue({1, 10, kAges});
  for (const auto& [kind, rows] : std::initializer_list<std::pair<const char*, int>>{
           {"a", 1}, {"a", 2}, {"b", 1}, {"a", 1}, {"", 1}, {"a", 3}, {"b", 1}}) {
    queue.add(kind, rows);
  }
  EXPECT_EQ(queue.run_all(), "a1; a2 a1; b1 b1; 1; a3");
  EXPECT_EQ(queue.batcher.counters().batches, (std::map<std::int64_t, std::int64_t>{{1, 2}, {2, 1}, {3, 2}}));
}

TEST(Batcher, BesideAnotherBatchOneStartsWhenItIsFullOrDue) {
  ByHand patient({2, 10, kAges});
  for (int count = 0; count < 4; ++count) {
    patient.add("a");
    EXPECT_EQ(patient.batcher.counters().in_flight, 1);
  }
  patient.add("a");
  EXPECT_EQ(patient.run_all(), "a1; a1 a1 a1 a1");

  ByHand hasty({2, 10, Duration(0.001)});
  hasty.add("a");
  hasty.add("b");
  EXPECT_EQ(hasty.next()->members.at(0)->kind, "a");
  EXPECT_EQ(hasty.next()->members.at(0)->kind, "b");
}

TEST(Batcher, ABatchThatFailsRunsAgainInHalvesUntilTheCauseFailsAlone) {
  ByHand queue({1, 10, {}});
  queue.add("first");
  const std::array errands{queue.add("a"), queue.add("a", 1, /*raises=*/true), queue.add("a"), queue.add("a")};
  EXPECT_EQ(queue.run_all(), "first1; a1 a1 a1 a1; a1 a1; a1; a1; a1 a1");
  for (const std::shared_ptr<Errand>& errand : errands) {
    EXPECT_EQ(errand->outcome.get(), errand->raises ? "raised" : "done");
  }
}

TEST(Batcher, ARequestIsGivenUpWhereverItIsUnlessItMustRunToItsEnd) {
  ByHand queue({1, 1, {}});
  const auto gone = std::make_exception_ptr(std::runtime_error("gone"));
  const std::shared_ptr<Errand> running = queue.add("a");
  const std::shared_ptr<Errand> waiting = queue.add("a");
  const std::shared_ptr<Errand> blocked = Errand::of("a");
  EXPECT_FALSE(queue.batcher.submit(blocked, Duration()));
  blocked->deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  EXPECT_TRUE(queue.batcher.submit(blocked, kAges));
  EXPECT_TRUE(blocked->outcome.get().starts_with("the request's deadline"));
  for (const std::shared_ptr<Errand>& errand : {waiting, running}) {
    queue.batcher.give_up(errand, gone);
    EXPECT_EQ(errand->outcome.get(), "gone");
  }
  const std::shared_ptr<Batch> abandoned = queue.next();
  EXPECT_EQ(abandoned->wanted, 0);
  EXPECT_TRUE(queue.batcher.finish(abandoned, nullptr).empty());

  const std::shared_ptr<Errand> stateful = Errand::of("");
  stateful->runs_to_its_end = true;
  queue.batcher.submit(stateful, Duration());
  queue.batcher.give_up(stateful, gone);
  EXPECT_EQ(queue.run_all(), "1");
  EXPECT_EQ(stateful->outcome.get(), "done");
}

TEST(Batcher, AStopFailsThoseThatWaitAndRefusesOthers) {
  ByHand queue({1, 4, {}});
  queue.add("a");
  const std::shared_ptr<Errand> waiting = queue.add("a");
  queue.batcher.stop(std::make_exception_ptr(Error("stopped")));
  EXPECT_EQ(waiting->outcome.get(), "stopped");
  EXPECT_TRUE(fails_with([&] { queue.add("a"); }, {"stopped"}));
}

/// A batch on the scheduler, as a pipeline has it.
class BatchJob final : public Job {
 public:
  BatchJob(Batcher& batcher, std::shared_ptr<Batch> batch, std::atomic<int>& open)
      : batcher_(batcher), batch_(std::move(batch)), open_(open) {}

  void run(std::int64_t /*request*/, std::size_t segment, std::size_t /*replica*/) override {
    if (segment == 2) {
      --open_;
      run_batch(batcher_, batch_);
    }
  }
  void cancel(const std::exception_ptr& /*error*/) override {}

 private:
  Batcher& batcher_;
  std::shared_ptr<Batch> batch_;
  std::atomic<int>& open_;
};

TEST(Batcher, UnderManyThreadsEachRequestGetsOneAnswerThatIsItsOwn) {
  constexpr int kInFlight = 3;
  std::atomic<int> open = 0;
  Scheduler scheduler({{}, {{0}, {0}}, {{1}, {1}}}, 2 * kInFlight, [](std::size_t /*worker*/) {});
  Batcher batcher({kInFlight, 8, Duration(1e-4)}, [&](const std::shared_ptr<Batch>& batch) {
    std::int64_t rows = 0;
    for (const std::shared_ptr<Ticket>& member : batch->members) {
      rows += member->rows;
      EXPECT_EQ(member->kind, batch->members.front()->kind);
    }
    EXPECT_LE(rows, 4);
    EXPECT_LE(++open, kInFlight);
    scheduler.submit(std::make_shared<BatchJob>(batcher, batch, open));
  });
  const auto run_client = [&](unsigned seed) {
    std::mt19937 random(seed);
    std::vector<std::pair<std::shared_ptr<Errand>, bool>> errands;
    for (int count = 0; count < 1500; ++count) {
      const std::shared_ptr<Errand> errand =
          Errand::of(std::string(random() % 3, 'a'), 1 + (random() % 2), random() % 10 == 0);
      if (random() % 8 == 0) {
        errand->deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(random() % 500);
      }
      while (!batcher.submit(errand, random() % 2 == 0 ? kAges : Duration())) {
        std::this_thread::yield();
      }
      if (errands.emplace_back(errand, random() % 8 == 0).second) {
        batcher.give_up(errand, std::make_exception_ptr(std::runtime_error("gone")));
      }
    }
    for (const auto& [errand, is_cancelled] : errands) {
      const std::string outcome = errand->outcome.get();
      EXPECT_TRUE(outcome == (errand->raises ? "raised" : "done") || (is_cancelled && outcome == "gone") ||
                  (errand->deadline && outcome.starts_with("the request's deadline")))
          << "seed " << seed << ": " << outcome;
    }
  };
  std::vector<std::jthread> clients;
  clients.reserve(6);
  for (unsigned seed = 0; seed < 6; ++seed) {
    clients.emplace_back(run_client, seed);
  }
  clients.clear();
  EXPECT_TRUE(batcher.drain(kAges) && scheduler.drain(kAges));
}

}  // namespace
}  // namespace cleave::test
