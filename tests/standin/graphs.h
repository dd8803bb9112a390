// A graph is the list of captured operations, replayed one after another in capture order.
#pragma once

#include "streams.h"

namespace standin {

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  void add(Operation operation);

  // Keeps `object` alive for as long as the graph or one of its instances lives.
  void retain(std::shared_ptr<void> object) {
    retained_.push_back(std::move(object));
  }

  const std::vector<Operation>& operations() const {
    return operations_;
  }

 private:
  std::vector<Operation> operations_;
  std::vector<std::shared_ptr<void>> retained_;
};

Handles<cudaGraph_t, Graph>& graphHandles();

} // namespace standin
