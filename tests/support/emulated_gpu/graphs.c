/* Graphs whose nodes form one chain. A launch queues a copy of the commands, so later updates leave it as it was. */
#include <stdlib.h>
#include <string.h>

#include "queues.h"

/* Tests set these, and read the rest. */
int instantiate_error, graphs_do_nothing;
int graph_launches, graphs_built, live_graphs, largest_graph, node_updates;

int cuGraphCreate(Queue **graph, unsigned flags) {
  *graph = calloc(1, sizeof(Queue));
  return live_allocations++, (*graph)->device = current_device(), 0;
}
int cuGraphDestroy(Queue *graph) {
  if (graph->twin) graph->twin->twin = NULL;
  return live_allocations--, free(graph->commands), free(graph), 0;
}

/* A node is its position, from 1. Each must wait for the one before it, or else a GPU could run the two at once. */
static int chained(size_t *node, const Queue *graph, const size_t *dependencies, size_t count) {
  int is_chained = graph->count ? count == 1 && *dependencies == graph->count : !count;
  return *node = graph->count + 1, is_chained;
}
int cuGraphAddKernelNode_v2(size_t *node, Queue *graph, const size_t *dependencies, size_t count, const KernelNode *kernel) {
  Command command;
  int is_chained = chained(node, graph, dependencies, count);
  int error = is_chained || !count ? describe_kernel(kernel, graph->device, &command) : INVALID;
  command.order = is_chained ? ORDERED : UNORDERED;
  return error ? error : append(graph, command);
}
int cuGraphAddDependencies_v2(Queue *graph, const size_t *from, const size_t *to, const unsigned char *edge, size_t count) {
  if (count != 1 || *to != *from + 1 || *to > graph->count || architecture() < 90) return INVALID;
  Command *after = &graph->commands[*to - 1];
  if (memcmp(edge, (char[8]){1, 0, 1}, 8) || after->order != UNORDERED || after[-1].kind != KERNEL) return INVALID;
  return after->order = OVERLAPPED, 0;
}
int cuGraphAddEventRecordNode(size_t *node, Queue *graph, const size_t *dependencies, size_t count, Event *event) {
  return chained(node, graph, dependencies, count) ? append(graph, (Command){TIME, .arguments = {(int64_t)event}}) : INVALID;
}

int cuGraphInstantiateWithFlags(Queue **ready, Queue *graph, unsigned long long flags) {
  if (instantiate_error) return instantiate_error;
  for (size_t i = 0; i < graph->count; i++)
    if (graph->commands[i].order == UNORDERED) return INVALID;
  cuGraphCreate(ready, 0);
  for (size_t i = 0; i < graph->count; i++) append(*ready, graph->commands[i]);
  (graph->twin = *ready)->twin = graph;
  if (graph->count > largest_graph) largest_graph = graph->count;
  return graphs_built++, live_graphs++, 0;
}
int cuGraphExecDestroy(Queue *ready) { return live_graphs--, cuGraphDestroy(ready); }

/* The node belongs to the graph that was instantiated, which must still be there. */
int cuGraphExecKernelNodeSetParams_v2(Queue *ready, size_t node, const KernelNode *kernel) {
  Command command;
  if (!ready->twin || node - 1 >= ready->count || describe_kernel(kernel, ready->device, &command)) return INVALID;
  command.order = ready->commands[node - 1].order;
  return ready->commands[node - 1] = command, node_updates++, 0;
}

int cuGraphLaunch(Queue *ready, Queue *stream) {
  int error = stream && stream->capture ? CAPTURING : 0;
  for (size_t i = 0; i < ready->count && !error && !graphs_do_nothing; i++) error = append(stream, ready->commands[i]);
  return graph_launches++, error;
}
