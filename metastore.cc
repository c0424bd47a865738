#include <metastore/store.h>
