// Everything that a service needs. Backends, migration and testing have headers of their own.
#pragma once

#include <metastore/election.h>
#include <metastore/queued_lock.h>
#include <metastore/resource_lock.h>
#include <metastore/store.h>
