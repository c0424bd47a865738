// The C API in C99: a record, a lock with a guarded write, and a callback.
//   cc quickstart.c $(pkg-config --cflags --libs metastore-c) && ./a.out [URL]
#include <metastore/c.h>
#include <stdio.h>
#include <stdlib.h>

// Ends the program if a call has failed.
static metastore_result_t* must(metastore_result_t* result) {
  if (result->error == METASTORE_OK) return result;
  fprintf(stderr, "%s: %s\n", metastore_error_name(result->error), result->message);
  exit(1);
}

static void print_value(void* label, const metastore_result_t* got) {
  printf("%s: %s\n", (const char*)label, got->error == METASTORE_OK ? got->value : got->message);
}

int main(int argc, char** argv) {
  metastore_result_t* result = must(metastore_open(argc > 1 ? argv[1] : "memory:", NULL));
  metastore_store_t* store = result->store;
  metastore_result_free(result);

  // With NULL as its last argument, a call blocks.
  metastore_result_free(must(metastore_put(store, "/app/greeting", "hello", 5, NULL, NULL)));
  result = must(metastore_get(store, "/app/greeting", NULL, NULL));
  printf("%s\n", result->value);
  metastore_result_free(result);

  result = must(metastore_lock_exclusive(store, "/app/mutex", 10000, NULL, NULL));
  metastore_lock_t* lock = result->lock;
  metastore_result_free(result);
  printf("locked, fencing token %lld\n", (long long)metastore_lock_token(lock));

  // The server applies this write only while the lock is held.
  metastore_call_options_t guarded = {.size = sizeof guarded, .lock = lock};
  metastore_result_free(must(metastore_put(store, "/app/owner", "node-1", 6, &guarded, NULL)));
  metastore_lock_close(lock);

  // With a receiver it returns at once.
  const metastore_receiver_t then = {.callback = print_value, .context = "owner"};
  metastore_get(store, "/app/owner", NULL, &then);

  metastore_close(store);  // waits for the callback
  return 0;
}
