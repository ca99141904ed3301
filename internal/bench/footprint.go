package bench

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mooncake-go/mooncake/internal/bench/wire"
)

// GroupCost is what each further group that has made no call adds to a process, in the mean.
type GroupCost struct {
	Threads     float64 `json:"threads"`
	Descriptors float64 `json:"descriptors"`
	MemoryBytes float64 `json:"memory_bytes"`
}

// holdings returns what the ranks' processes hold, divided by count.
func (d *drill) holdings(count int) (sum GroupCost) {
	for _, pid := range d.team.pids {
		field := func(name string) float64 {
			value, _ := strconv.ParseFloat(found(fmt.Sprintf("/proc/%d/status", pid), name+`:\s*(\d+)`), 64)
			return value / float64(count)
		}
		descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
		sum.Descriptors += float64(len(descriptors)) / float64(count)
		sum.Threads += field("Threads")
		sum.MemoryBytes += 1024 * field("VmRSS")
	}
	return sum
}

func (d *drill) timeNewGroups(ctx context.Context) error {
	before := d.holdings(d.Ranks * d.Samples)
	var samplesUS []float64
	for range d.Samples {
		began, ended, err := d.ask(ctx, nobody, func(int) wire.Request { return wire.Request{Do: wire.NewGroup} })
		if err != nil {
			return err
		}
		samplesUS = append(samplesUS, microseconds(ended.Sub(began)))
	}
	after := d.holdings(d.Ranks * d.Samples)
	d.session.report.GroupCost = &GroupCost{
		after.Threads - before.Threads, after.Descriptors - before.Descriptors, after.MemoryBytes - before.MemoryBytes,
	}
	d.add(Recovery{Case: newGroup}, samplesUS)
	return nil
}

func (d *drill) cpuTimes() (times []time.Duration, _ error) {
	for _, pid := range d.team.pids {
		// This is the clock that clock_getcpuclockid(3) gives.
		var used unix.Timespec
		if err := unix.ClockGettime(int32(^pid<<3|2), &used); err != nil {
			return nil, err
		}
		times = append(times, time.Duration(used.Nano()))
	}
	return times, nil
}

func (d *drill) measureIdle(ctx context.Context) error {
	if err := d.prepare(ctx, loss{}, nobody); err != nil {
		return err
	}
	began := time.Now()
	before, err := d.cpuTimes()
	if err != nil {
		return err
	}
	select {
	case <-time.After(d.Idle):
	case <-ctx.Done():
	}
	after, err := d.cpuTimes()
	var most time.Duration
	for rank := range after {
		most = max(most, after[rank]-before[rank])
	}
	d.session.report.IdleCPU = new(most.Seconds() / time.Since(began).Seconds())
	return err
}
