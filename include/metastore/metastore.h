// Everything that a service needs. Backends, migration and testing have headers of their own.
#pragma once

#include <metastore/store.h>
