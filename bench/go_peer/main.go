// The Go clients of Oxia and etcd under the loads of `metastore bench`. They work on /peer/0 and up.
//
//	go_peer oxia://HOST:PORT put|get IN_FLIGHT SECONDS LINGER
//	go_peer etcd://HOST:PORT put|get IN_FLIGHT SECONDS CONNECTIONS
package main

import (
	"fmt"
	"log"
	"net/url"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const records = 10_000

var value = make([]byte, 128)

// A client has a blocking call for each kind of work. A get of an absent record is an error.
type client map[string]func(path string) error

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
func keepBusy(width int, length time.Duration, call func(string) error) int {
	paths := make([]string, records)
	for i := range paths {
		paths[i] = "/peer/" + strconv.Itoa(i)
	}
	var made atomic.Int64
	var callers sync.WaitGroup
	end := time.Now().Add(length)
	// Neither client has callbacks, so each open call needs a goroutine that waits for it.
	for range width {
		callers.Go(func() {
			for time.Now().Before(end) {
				must(0, call(paths[made.Add(1)%records]))
			}
		})
	}
	callers.Wait()
	return int(made.Load())
}

func main() {
	if len(os.Args) != 6 {
		log.Fatal("usage: go_peer URL put|get IN_FLIGHT SECONDS LINGER|CONNECTIONS")
	}
	store := must(url.Parse(os.Args[1]))
	width := must(strconv.Atoi(os.Args[3]))
	length := must(time.ParseDuration(os.Args[4] + "s"))
	var calls client
	if store.Scheme == "etcd" {
		calls = connectToEtcd(store.Host, must(strconv.Atoi(os.Args[5])))
	} else {
		calls = connectToOxia(store.Host, must(time.ParseDuration(os.Args[5])))
	}
	must(0, calls["get"]("/peer/0"))

	began, spent := time.Now(), cpu()
	made := keepBusy(width, length, calls[os.Args[2]])
	fmt.Printf("{\"per_second\":%f,\"cpu_us\":%f}\n", float64(made)/time.Since(began).Seconds(),
		float64((cpu()-spent).Microseconds())/float64(made))
}
