// The devices that run a program together.
#ifndef LZ_BASE_ASSIGNMENT_H_
#define LZ_BASE_ASSIGNMENT_H_

#include "lazuli.h"

// Zero is for a program that runs on any one device.
typedef struct lz_device_assignment {
  int count;
  bool is_partitioned;  // The backend divides the program among them. Otherwise each runs a replica.
  // Replicas are then named by their processes, which have one device each, and partitions by global number.
  bool spans_processes;
  uint8_t devices[LZ_MAX_DEVICES];
  int local_partitions;  // How many are this process's, if it is partitioned and spans processes.
} lz_device_assignment;

// How many of them are this process's.
static inline int lz_assignment_local_count(const lz_device_assignment *assignment) {
  if (assignment->is_partitioned && assignment->spans_processes) return assignment->local_partitions;
  return assignment->spans_processes || assignment->count == 0 ? 1 : assignment->count;
}

// The devices of all the processes that share partitioned programs, by their global numbers.
typedef struct lz_cluster {
  int count, process_count;
  int process_of[LZ_MAX_DEVICES];
  int number_of_local[LZ_MAX_DEVICES];  // Ascending.
} lz_cluster;

#endif  // LZ_BASE_ASSIGNMENT_H_
