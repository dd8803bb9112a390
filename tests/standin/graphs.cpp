#include "graphs.h"

#include <algorithm>

#include "faults.h"

namespace standin {
namespace {

Handles<cudaGraphExec_t, Graph>& instanceHandles() {
  return immortal<Handles<cudaGraphExec_t, Graph>>();
}

Handles<cudaUserObject_t, void>& userObjectHandles() {
  return immortal<Handles<cudaUserObject_t, void>>();
}

} // namespace

Graph::~Graph() {
  for (const Operation& operation : operations_) {
    if (operation.order) {
      --operation.order->graphs;
    }
  }
  progress().notify_all();
}

void Graph::add(Operation operation) {
  if (operation.order) {
    ++operation.order->graphs;
  }
  operations_.push_back(std::move(operation));
}

Handles<cudaGraph_t, Graph>& graphHandles() {
  return immortal<Handles<cudaGraph_t, Graph>>();
}

} // namespace standin

using namespace standin;

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return runtimeCall([&](Lock&) {
    // The stand-in can count nodes, but not list them.
    require(nodes == nullptr, cudaErrorNotSupported);
    *count = graphHandles().at(graph)->operations().size();
  });
}

cudaError_t cudaGraphConditionalHandleCreate(
    cudaGraphConditionalHandle* handle, cudaGraph_t, unsigned /*value*/, unsigned /*flags*/) {
  *handle = 1;
  return cudaSuccess;
}

// No kernel computes the condition, so a body becomes part of its parent and runs exactly once.
cudaError_t cudaGraphAddNode(
    cudaGraphNode_t* node,
    cudaGraph_t graph,
    const cudaGraphNode_t* /*dependencies*/,
    const cudaGraphEdgeData* /*edges*/,
    size_t /*dependencyCount*/,
    cudaGraphNodeParams* parameters) {
  return runtimeCall([&](Lock&) {
    require(parameters->type == cudaGraphNodeTypeConditional, cudaErrorNotSupported);
    static thread_local cudaGraph_t body;
    body = graph;
    parameters->conditional.phGraph_out = &body;
    *node = nullptr;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtimeCall([&](Lock&) { graphHandles().remove(graph); });
}

cudaError_t cudaGraphInstantiateWithFlags(
    cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long /*flags*/) {
  return runtimeCall([&](Lock&) { *instance = instanceHandles().add(graphHandles().at(graph)); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  return runtimeCall([&](Lock&) { instanceHandles().remove(instance); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  return runtimeCall([&](Lock& lock) {
    auto graph = instanceHandles().at(instance);
    auto operations = graph->operations();
    require(
        !faults().graphsRefuseWrites ||
            std::ranges::none_of(operations, &Operation::isMemoryOperation),
        cudaErrorNotSupported);
    // This last operation keeps the graph alive while it runs, even if its handles are destroyed.
    operations.push_back({.run = [graph] {}});
    launch(lock, findStream(stream), std::move(operations));
  });
}

cudaError_t cudaUserObjectCreate(
    cudaUserObject_t* handle,
    void* object,
    cudaHostFn_t destroy,
    unsigned references,
    unsigned /*flags*/) {
  return runtimeCall([&](Lock&) {
    require(references == 1, cudaErrorNotSupported);
    // The last reference goes under the runtime's lock, where no application code may run.
    *handle = userObjectHandles().add(std::shared_ptr<void>(object, [destroy](void* released) {
      startThread("standin-release", [=] { destroy(released); });
    }));
  });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t handle, unsigned /*references*/) {
  return runtimeCall([&](Lock&) { userObjectHandles().remove(handle); });
}

cudaError_t cudaGraphRetainUserObject(
    cudaGraph_t graph, cudaUserObject_t handle, unsigned /*references*/, unsigned flags) {
  return runtimeCall([&](Lock&) {
    graphHandles().at(graph)->retain(userObjectHandles().at(handle));
    if ((flags & cudaGraphUserObjectMove) != 0) {
      userObjectHandles().remove(handle);
    }
  });
}
