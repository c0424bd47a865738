// Everything that a service needs. Backends, migration, Prometheus and testing have headers of
// their own.
#pragma once

#include <metastore/barrier.h>
#include <metastore/cache.h>
#include <metastore/config.h>
#include <metastore/counter.h>
#include <metastore/election.h>
#include <metastore/journal.h>
#include <metastore/membership.h>
#include <metastore/queued_lock.h>
#include <metastore/reentrant_mutex.h>
#include <metastore/registry.h>
#include <metastore/resource_lock.h>
#include <metastore/stats.h>
#include <metastore/store.h>
#include <metastore/table_view.h>
#include <metastore/transaction.h>
#include <metastore/work_queue.h>
