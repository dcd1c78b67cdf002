// For clang. MLX's headers wake its scheduler through std::atomic, which looks for sleeping threads
// in this table. GCC marks the table as one for the whole process. With clang the runtime would have
// an empty one of its own, and MLX would sleep for ever.
#define TABLE _ZZNSt8__detail18__waiter_pool_base6_S_forEPKvE3__w
  .bss
  .balign 64
  .type TABLE, %gnu_unique_object
  .size TABLE, 2048
TABLE:
  .zero 2048
  .section .note.GNU-stack, "", %progbits
