// Check reads the workers' histories, and has Porcupine look for an order that explains each key.
//
//	check FOLDER [FROM UNTIL]
//
// It prints a JSON summary of FOLDER/*.jsonl. For each key that fails it draws the history in
// FOLDER, and exits with 1. FROM and UNTIL, in nanoseconds, bound the time in which a replica that
// lacked some writes may have served reads.
package main

import (
	"encoding/json"
	"log"
	"math"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/anishathalye/porcupine"
)

type summary struct {
	// By kind and outcome, such as "swap ok".
	Calls map[string]int `json:"calls"`
	// By key: "Illegal", "Unknown" if the search took too long, or "Stale" if all that is wrong is
	// that reads between FROM and UNTIL found older values.
	Violations map[string]porcupine.CheckResult `json:"violations"`
}

func must(err error) {
	if err != nil {
		log.Print(err)
		os.Exit(2)
	}
}

func main() {
	if len(os.Args) != 2 && len(os.Args) != 4 {
		must(os.ErrInvalid)
	}
	var stale []int64
	for _, argument := range os.Args[2:] {
		bound, err := strconv.ParseInt(argument, 10, 64)
		must(err)
		stale = append(stale, bound)
	}
	folder := os.Args[1]
	files, err := filepath.Glob(filepath.Join(folder, "*.jsonl"))
	must(err)

	result := summary{map[string]int{}, map[string]porcupine.CheckResult{}}
	byKey := map[string][]porcupine.Operation{}
	for client, file := range files {
		calls, err := readHistory(file)
		must(err)
		for _, call := range calls {
			result.Calls[call.Kind+" "+call.Outcome]++
			operation := porcupine.Operation{ClientId: client, Input: call, Call: call.Call, Return: call.Return}
			if call.unknown() {
				operation.Return = math.MaxInt64
			}
			if call.tells() {
				byKey[call.Key] = append(byKey[call.Key], operation)
			}
		}
	}

	for key, history := range byKey {
		if verdict := porcupine.CheckOperationsTimeout(model, history, 5*time.Minute); verdict != porcupine.Ok {
			if stale != nil && porcupine.CheckOperationsTimeout(model, withoutReads(history, stale[0], stale[1]), 5*time.Minute) == porcupine.Ok {
				verdict = "Stale"
			}
			result.Violations[key] = verdict
			_, details := porcupine.CheckOperationsVerbose(model, history, time.Minute)
			must(porcupine.VisualizePath(model, details, filepath.Join(folder, url.PathEscape(key)+".html")))
		}
	}
	must(json.NewEncoder(os.Stdout).Encode(result))
	if len(result.Violations) > 0 {
		os.Exit(1)
	}
}
