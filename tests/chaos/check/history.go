package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
)

// A Call is one operation of a worker. A history has a JSON line when it begins, and another with
// the same ID when it ends. Lines without an ID are notes for people.
type Call struct {
	ID string // also the value that any kind of write stores
	// "read", "write", "swap" or "guarded"; "hold" for one look at a lock's ValidToken; "transfer"
	// for a transaction that swaps its key; or "audit" for a read of the sum that transfers keep.
	Kind string
	Key  string // a register, or a lock together with the record that its holders write
	// What a swap's record held when its version was read. An absent record holds "".
	Expected string
	Outcome  string // "ok", the name of an error, or "" if the worker died first
	Value    string // what a read found
	Holder   string // the handle of a hold or a guarded write
	Token    int64
	Healed   int64 // if set, a larger token that a guarded write may have been made under instead
	Call     int64 // nanoseconds
	Return   int64
}

// unknown says whether the call may take effect at any later time, or never.
func (call *Call) unknown() bool {
	return call.Kind != "read" && call.Kind != "audit" && (call.Outcome == "" || call.Outcome == "outcome_unknown")
}

// tells says whether the call constrains the history. One that failed must have had no effect,
// so a read that finds its value is a violation.
func (call *Call) tells() bool {
	return call.Outcome == "ok" || call.Outcome == "bad_version" || call.unknown()
}

func readHistory(name string) ([]*Call, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var calls []*Call
	byID := map[string]*Call{}
	reader := bufio.NewReader(file)
	for number := 1; ; number++ {
		line, err := reader.ReadBytes('\n')
		if err == io.EOF {
			// A line that lacks its end is from a worker that was killed as it wrote.
			return calls, nil
		}
		var call Call
		if err == nil {
			err = json.Unmarshal(line, &call)
		}
		if begun := byID[call.ID]; err == nil && begun != nil {
			err = json.Unmarshal(line, begun)
		} else if call.ID != "" {
			byID[call.ID] = &call
			calls = append(calls, &call)
		}
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", name, number, err)
		}
	}
}
