package main

import (
	"context"
	"fmt"
	"math/rand/v2"

	etcd "go.etcd.io/etcd/client/v3"
)

func connectToEtcd(address string, connections int) client {
	pool := make([]*etcd.Client, connections)
	for i := range pool {
		pool[i] = must(etcd.New(etcd.Config{Endpoints: []string{address}}))
	}
	return client{
		"get": func(path string) error {
			reply, err := pool[rand.N(connections)].Get(context.Background(), path)
			if err == nil && len(reply.Kvs) == 0 {
				return fmt.Errorf("%s is absent", path)
			}
			return err
		},
		"put": func(path string) error {
			_, err := pool[rand.N(connections)].Put(context.Background(), path, string(value))
			return err
		},
	}
}
