// Oxia's Go client under the loads of `metastore bench`. It works on /peer/0 and up.
//
//	oxia_peer HOST:PORT put|get IN_FLIGHT SECONDS LINGER
package main

import (
	"fmt"
	"log"
	"os"
	"strconv"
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
	open := make([]<-chan R, width)
	made := 0
	for end := time.Now().Add(length); made < width || time.Now().Before(end); made++ {
		if made >= width {
			must(0, check(<-open[made%width]))
		}
		open[made%width] = start(paths[made%records])
	}
	for _, call := range open {
		must(0, check(<-call))
	}
	return made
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
