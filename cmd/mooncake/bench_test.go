package main

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/internal/bench"
)

func runBench(t *testing.T, flags string) (stdout, stderr string, err error) {
	var out, messages bytes.Buffer
	command := mooncake(t, strings.Fields("bench --no-peer --time 1us "+flags)...)
	command.Stdout, command.Stderr = &out, &messages
	err = command.Run()
	return out.String(), messages.String(), err
}

func TestBenchPrintsJSONOrATable(t *testing.T) {
	stdout, stderr, err := runBench(t, "--ops broadcast --sizes 8,4k --json")
	require.NoError(t, err, stderr)
	var report bench.Report
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	require.Len(t, report.Results, 2)
	assert.Equal(t, 4096, report.Results[1].Bytes)
	assert.NotEmpty(t, report.Machine.CPU)
	assert.NotEmpty(t, report.Versions["Go"])
	assert.Contains(t, stderr, "[2/2] broadcast")

	stdout, stderr, err = runBench(t, "--ops broadcast --sizes 4k")
	require.NoError(t, err, stderr)
	assert.Regexp(t, `broadcast.*\| +2 \| +4 KiB \| +float32 \|`, stdout)
}

func TestBenchNamesABadFlagInOneLine(t *testing.T) {
	for _, flags := range []string{
		"--ops sort", "--ops all_gather_list", "--ops send_recv --ranks 1", "--ranks 0", "--ranks two", "--sizes 4x", "--sizes 6",
		"--dtype int7", "--reduce mean", "--device tpu", "--time 0s", "--tokens 0", "--max-tokens -1", "--hidden 72",
		"--experts 7", "--top-k 300", "--dispatch-dtype fp4", "--tokens 65536", "--colour",
	} {
		stdout, stderr, err := runBench(t, flags)
		assert.Error(t, err, flags)
		assert.Empty(t, stdout, flags)
		assert.Contains(t, stderr, strings.Fields(flags)[0])
		assert.Equal(t, 1, strings.Count(stderr, "\n"), stderr)
	}
}
