package main

import (
	"fmt"

	"github.com/anishathalye/porcupine"
)

// The state of one key: a record's value, and for a lock its last holder and that one's token.
type state struct {
	value  string
	holder string
	token  int64
}

// admits says whether the call's handle may hold the lock now. Two holders at once would show as a
// token that falls, or that two handles share.
func (now state) admits(call *Call) bool {
	return call.Token > now.token || call.Token == now.token && call.Holder == now.holder
}

var model = porcupine.Model{
	Init: func() any { return state{} },
	Step: func(before, call, _ any) (bool, any) { return step(before.(state), call.(*Call)) },
	DescribeOperation: func(call, _ any) string {
		return fmt.Sprintf("%+v", *call.(*Call))
	},
}

func step(now state, call *Call) (bool, state) {
	switch call.Kind {
	case "read":
		return call.Value == now.value, now
	case "write":
		return call.Outcome != "bad_version", state{value: call.ID}
	case "audit":
		return call.Value == "0", now
	case "swap", "transfer":
		if call.Expected == now.value {
			return call.Outcome != "bad_version", state{value: call.ID}
		}
		return call.Outcome != "ok", now
	case "hold":
		return now.admits(call), state{now.value, call.Holder, call.Token}
	case "guarded":
		if now.admits(call) {
			return call.Outcome != "bad_version", state{call.ID, call.Holder, call.Token}
		}
		if call.Healed > now.token || call.Healed == now.token && call.Holder == now.holder {
			return call.Outcome != "bad_version", state{call.ID, call.Holder, call.Healed}
		}
		// A later holder has been granted the lock or has written, so this must not apply.
		return call.unknown(), now
	}
	return false, now
}

// withoutReads leaves out the reads in a span of time that found what the register may once have
// held, and the audits. A read of any other value stays, and so does every write and every hold.
func withoutReads(history []porcupine.Operation, from, until int64) []porcupine.Operation {
	writtenAt := map[string]int64{"": 0}
	for _, operation := range history {
		if call := operation.Input.(*Call); call.Kind != "read" && call.Outcome != "bad_version" {
			writtenAt[call.ID] = call.Call
		}
	}
	var kept []porcupine.Operation
	for _, operation := range history {
		call := operation.Input.(*Call)
		at, written := writtenAt[call.Value]
		mayBeStale := call.Kind == "audit" || call.Kind == "read" && written && at <= call.Return
		if !mayBeStale || call.Return < from || call.Call > until {
			kept = append(kept, operation)
		}
	}
	return kept
}
