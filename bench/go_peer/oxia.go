package main

import (
	"time"

	"github.com/oxia-db/oxia/oxia"
)

func connectToOxia(address string, linger time.Duration) client {
	store := must(oxia.NewAsyncClient(address, oxia.WithBatchLinger(linger)))
	return client{
		"get": func(path string) error { return (<-store.Get(path)).Err },
		"put": func(path string) error { return (<-store.Put(path, value)).Err },
	}
}
