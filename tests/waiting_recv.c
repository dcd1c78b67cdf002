// MLX's ring calls recv in a busy loop. With more ranks than cores, a rank that waits would take
// the processor from the one that it waits for. Preloaded, this makes each empty call pause.
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <stddef.h>
#include <sys/socket.h>

ssize_t recv(int descriptor, void* buffer, size_t size, int flags) {
  ssize_t received = recvfrom(descriptor, buffer, size, flags, NULL, NULL);
  if (received < 0 && errno == EAGAIN) {
    struct pollfd readable = {descriptor, POLLIN, 0};
    struct timespec at_most = {0, 200000};
    ppoll(&readable, 1, &at_most, NULL);
    errno = EAGAIN;
  }
  return received;
}
