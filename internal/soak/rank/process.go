package rank

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mooncake-go/mooncake/ep"
	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/rendezvous"
)

type process struct {
	config           Config
	onHost, onDevice *memory
	// subgroup is nil on a rank that has no place in it.
	world, subgroup *team
	buffer          *ep.Buffer
	// step is 0 while the rank has yet to hear it from its peers.
	step int32
	// last is the world's last roll call, and gone the ranks that cannot answer the next as they are.
	last roll
	gone Set

	// asked and left count the orders to leave.
	asked     atomic.Int32
	left      int32
	measuring atomic.Bool
	// interrupt ends the step's waits for joiners.
	interrupt atomic.Pointer[context.CancelFunc]
	stalls    stalls

	reporting sync.Mutex
}

// Serve is the life of a rank, if Variable is set. It exits at the first thing that is wrong.
func Serve() {
	text, isRank := os.LookupEnv(Variable)
	if !isRank {
		return
	}
	// A test binary raises it, and each processor keeps free pages that would blur the footprint.
	runtime.SetDefaultGOMAXPROCS()
	p := &process{}
	err := json.Unmarshal([]byte(text), &p.config)
	if err == nil {
		err = p.serve(context.Background())
	}
	p.report(Report{Failure: fmt.Sprintf("step %d: %v", p.step, err)})
	os.Exit(1)
}

func (p *process) report(r Report) {
	p.reporting.Lock()
	defer p.reporting.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(r); err != nil {
		panic(err)
	}
}

// announce lets blows find the calls that are long enough to be hit in the middle.
func (p *process) announce(elements int) {
	if elements > mostElements/10 {
		p.report(Report{Cue: Calling})
	}
}

func (p *process) serve(ctx context.Context) error {
	orders := make(chan os.Signal, 2)
	signal.Notify(orders, Leave, Measure)
	go p.obey(orders)
	go p.stalls.watch()
	if err := p.open(ctx); err != nil {
		return err
	}
	for {
		if p.step == 0 {
			p.report(Report{Cue: Joining})
			if err := p.world.join(ctx); err != nil {
				return fmt.Errorf("joining: %w", err)
			}
			p.report(Report{Cue: Joined})
		}
		err := p.takeStep(ctx)
		for ; err == nil; err = p.takeStep(ctx) {
			p.step++
		}
		if !is[*pg.InactiveError](err) {
			return err
		}
		if stall := p.stalls.takeLongest(); p.leaving() {
			p.left++
		} else if stall < p.config.FailureTimeout/2 {
			return fmt.Errorf("this rank never stood still for more than %s, and yet: %w", stall, err)
		}
		p.step, p.last, p.gone = 0, nil, 0
	}
}

func (p *process) obey(orders <-chan os.Signal) {
	for order := range orders {
		if order == Leave {
			p.asked.Add(1)
		} else {
			p.measuring.Store(true)
		}
	}
}

func (p *process) leaving() bool { return p.asked.Load() > p.left }

// subgroupRanks leaves one rank out, and has the others in an order of its own.
func subgroupRanks(size int) (ranks []int) {
	for rank := range size - 1 {
		ranks = append(ranks, (rank+2)%size)
	}
	return ranks
}

func (p *process) open(ctx context.Context) (err error) {
	c := p.config
	if p.onHost, p.onDevice, err = newMemories(c.Device, c.Size); err != nil {
		return err
	}
	store, err := rendezvous.Dial(ctx, c.Store)
	if err != nil {
		return err
	}
	world, err := pg.Init(ctx, pg.Config{Rank: c.Rank, Size: c.Size, Store: store, Membership: pg.Membership{Extension: c.Replacement}})
	if err != nil {
		return err
	}
	if p.world, err = p.newTeam("world", world); err != nil {
		return err
	}
	if ranks := subgroupRanks(c.Size); slices.Contains(ranks, c.Rank) {
		subgroup, err := world.NewGroup(ctx, "subgroup", ranks)
		if err != nil {
			return err
		}
		if p.subgroup, err = p.newTeam("subgroup", subgroup); err != nil {
			return err
		}
	}
	if p.buffer, err = ep.NewBuffer(ctx, world, ep.Config{}); err != nil {
		return err
	}
	world.Watch(func(event pg.Event) {
		if interrupt := p.interrupt.Load(); interrupt != nil && !event.Active {
			(*interrupt)()
		}
	})
	if !c.Replacement {
		p.step = 1
	}
	return world.SetFailureTimeout(c.FailureTimeout)
}

// stalls measures how long the process stands still, which is the only excuse for evicting it.
type stalls struct {
	mu            sync.Mutex
	last, longest time.Duration
}

func (s *stalls) watch() {
	for ; ; time.Sleep(10 * time.Millisecond) {
		s.note()
	}
}

func (s *stalls) note() {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := Now()
	if s.last != 0 {
		s.longest = max(s.longest, now-s.last)
	}
	s.last = now
}

func (s *stalls) takeLongest() (longest time.Duration) {
	s.note()
	s.mu.Lock()
	defer s.mu.Unlock()
	longest, s.longest = s.longest, 0
	return longest
}
