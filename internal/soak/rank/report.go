// Package rank is one process of a soak. It makes seeded calls through the public API for ever, checks
// each against an oracle, and reports what it saw. It joins again whenever it finds itself inactive.
package rank

import (
	"fmt"
	"math/bits"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Variable holds a process's Config as JSON.
const Variable = "MOONCAKE_SOAK_RANK"

// What the supervisor can ask of a rank that has reported a step.
const (
	// Leave has it deactivated, by itself or by its peers. Then it joins again.
	Leave = syscall.SIGUSR1
	// Measure has it report its Footprint.
	Measure = syscall.SIGUSR2
)

// Config is a process's part in a soak.
type Config struct {
	Rank, Size, Device int
	Replacement        bool
	Store              string
	Seed               uint64
	FailureTimeout     time.Duration
}

// Report is a line of JSON on a rank's standard output. It has one part.
type Report struct {
	Call      *Call     `json:",omitempty"`
	Step      *Step     `json:",omitempty"`
	Cue       Cue       `json:",omitempty"`
	Footprint Footprint `json:",omitempty"`
	// Failure is the rank's last word.
	Failure string `json:",omitempty"`
}

// Cue is a moment that the supervisor can aim a blow at.
type Cue int

// The cues.
const (
	// Calling comes just before a call of several steps.
	Calling Cue = iota + 1
	// Joining comes just before Join, and Joined after it.
	Joining
	Joined
)

// Call is what every rank that finishes a call must report alike.
type Call struct {
	Step int
	// Place tells apart the calls of a step.
	Place      string
	Name       string
	Mask, Lost Set
	// Digest is that of the result, if all ranks get the same.
	Digest uint32
}

// Step says that a rank has finished a step as a member of all its groups.
type Step struct {
	Began time.Duration
	// Left counts the times that the process has obeyed Leave.
	Left int
}

// Now reads a clock that all processes share.
func Now() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return time.Duration(now.Nano())
}

// Set has a bit for each rank.
type Set uint32

func setOf(ranks ...int) (s Set) {
	for _, rank := range ranks {
		s |= 1 << rank
	}
	return s
}

func maskOf(active []int32) (s Set) {
	for rank, entry := range active {
		s |= Set(entry) << rank
	}
	return s
}

func everyone(size int) Set { return 1<<size - 1 }

func (s Set) has(rank int) bool { return s&setOf(rank) != 0 }

func (s Set) ranks() (ranks []int) {
	for ; s != 0; s &= s - 1 {
		ranks = append(ranks, bits.TrailingZeros32(uint32(s)))
	}
	return ranks
}

func (s Set) String() string { return fmt.Sprint(s.ranks()) }
