package main

import (
	"fmt"

	"github.com/anishathalye/porcupine"
)

// The state of one key: a register's value, or the last holder of a lock and its token.
type state struct {
	value string
	token int64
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
	case "swap":
		if call.Expected == now.value {
			return call.Outcome != "bad_version", state{value: call.ID}
		}
		return call.Outcome != "ok", now
	case "hold":
		// Two holders at once would show as a token that falls, or that two handles share.
		next := state{call.Value, call.Token}
		return next == now || next.token > now.token, next
	}
	return false, now
}
