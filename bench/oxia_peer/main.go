// Oxia's Go client under the loads of `metastore bench`. It works on /peer/0 and up.
//
//	oxia_peer HOST:PORT put|get IN_FLIGHT SECONDS LINGER
package main

import (
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/oxia-db/oxia/oxia"
)

const records = 10_000

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func cpu() time.Duration {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// keepBusy keeps width calls open for that long, and says how many it made.
func keepBusy[R any](width int, length time.Duration, start func(string) <-chan R, check func(R) error) int {
	paths := make([]string, records)
	for i := range paths {
		paths[i] = "/peer/" + strconv.Itoa(i)
	}
	var made atomic.Int64
	var callers sync.WaitGroup
	end := time.Now().Add(length)
	// Results come on unbuffered channels, so each open call needs a goroutine that waits for it.
	for range width {
		callers.Go(func() {
			for time.Now().Before(end) {
				must(0, check(<-start(paths[made.Add(1)%records])))
			}
		})
	}
	callers.Wait()
	return int(made.Load())
}

func main() {
	if len(os.Args) != 6 {
		log.Fatal("usage: oxia_peer HOST:PORT put|get IN_FLIGHT SECONDS LINGER")
	}
	width := must(strconv.Atoi(os.Args[3]))
	length := must(time.ParseDuration(os.Args[4] + "s"))
	linger := must(time.ParseDuration(os.Args[5]))
	client := must(oxia.NewAsyncClient(os.Args[1], oxia.WithBatchLinger(linger)))
	defer client.Close()
	value := make([]byte, 128)
	must(0, (<-client.Get("/peer/0")).Err)

	began, spent := time.Now(), cpu()
	var made int
	if os.Args[2] == "get" {
		get := func(path string) <-chan oxia.GetResult { return client.Get(path) }
		made = keepBusy(width, length, get, func(result oxia.GetResult) error { return result.Err })
	} else {
		put := func(path string) <-chan oxia.PutResult { return client.Put(path, value) }
		made = keepBusy(width, length, put, func(result oxia.PutResult) error { return result.Err })
	}
	fmt.Printf("{\"per_second\":%f,\"cpu_us\":%f}\n", float64(made)/time.Since(began).Seconds(),
		float64((cpu()-spent).Microseconds())/float64(made))
}
