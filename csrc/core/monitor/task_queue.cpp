#include "core/monitor/task_queue.h"

namespace watchdog {

bool TaskQueue::run(Millis limit, std::function<bool()> step) {
  const auto task = std::make_shared<Task>(Task{std::move(step)});
  std::unique_lock lock(mutex_);
  tasks_.push_back(task);
  hasTasks_ = true;
  recorder_.wakeMonitor();
  taskDone_.wait_for(lock, std::chrono::milliseconds(limit), [&] { return task->done || closed_; });
  tasks_.remove(task);
  return task->done;
}

void TaskQueue::runSteps() {
  std::unique_lock lock(mutex_);
  const auto tasks = tasks_;
  for (const auto& task : tasks) {
    lock.unlock();
    const bool done = task->step();
    lock.lock();
    if (done) {
      task->done = true;
      tasks_.remove(task);
      taskDone_.notify_all();
    }
  }
  hasTasks_ = !tasks_.empty();
}

void TaskQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  taskDone_.notify_all();
}

} // namespace watchdog
