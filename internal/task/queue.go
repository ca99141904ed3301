package task

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
)

// Queue runs work one at a time, in the order in which it was asked for. Blocking work runs on its
// caller's goroutine. Other work runs in the background, or on a goroutine that would wait for it.
type Queue struct {
	// turn is held while work runs.
	turn    turn
	waiting atomic.Int32
	failed  func() error

	mu       sync.Mutex
	jobs     []*Job
	draining bool
}

// Job is work that was started.
type Job struct {
	Outcome
	queue *Queue
	ctx   context.Context
	run   func(context.Context) error
	done  chan struct{}
}

// NewQueue returns an empty queue. Once failed returns an error, Enter does instead of waiting.
func NewQueue(failed func() error) *Queue {
	return &Queue{turn: turn{released: make(chan struct{}, 1)}, failed: failed}
}

// Enter returns once all earlier work has finished, and holds back later work until Leave.
func (q *Queue) Enter(ctx context.Context) error {
	if !q.turn.try() {
		if ctx.Value(q) != nil {
			return errors.New("mooncake: work that was started must use the handle that it is given, or it waits for itself")
		}
		if _, err := q.turn.await(either{ctx, q.failed}, nil); err != nil {
			return err
		}
	}
	q.runAll(ctx)
	return nil
}

// Seize is an Enter that cannot fail.
func (q *Queue) Seize() {
	q.turn.take()
	q.runAll(context.Background())
}

func (q *Queue) runAll(runner context.Context) {
	for q.waiting.Load() > 0 {
		q.runNext(runner)
	}
}

// Waiting returns how many jobs have not begun.
func (q *Queue) Waiting() int { return int(q.waiting.Load()) }

// Leave follows Seize or a successful Enter.
func (q *Queue) Leave() { q.turn.release() }

// Start queues work, which gets ctx.
func (q *Queue) Start(ctx context.Context, run func(context.Context) error) *Job {
	job := &Job{queue: q, ctx: ctx, run: run, done: make(chan struct{})}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.jobs = append(q.jobs, job)
	q.waiting.Add(1)
	if !q.draining {
		q.draining = true
		go q.drain()
	}
	return job
}

func (q *Queue) drain() {
	for {
		q.mu.Lock()
		more := len(q.jobs) > 0
		q.draining = more
		q.mu.Unlock()
		if !more {
			return
		}
		q.turn.take()
		if q.waiting.Load() > 0 {
			q.runNext(context.Background())
		}
		q.Leave()
	}
}

// runNext runs the oldest job, which also ends if its runner's context does. The caller has the turn.
func (q *Queue) runNext(runner context.Context) {
	q.mu.Lock()
	job := q.jobs[0]
	q.jobs[0], q.jobs = nil, q.jobs[1:]
	q.waiting.Add(-1)
	q.mu.Unlock()
	err := job.run(either{context.WithValue(job.ctx, q, job), runner.Err})
	job.run = nil
	job.Finish(err)
	close(job.done)
}

// either is a context that also ends when other fails.
type either struct {
	context.Context
	other func() error
}

func (e either) Err() error {
	if err := e.other(); err != nil {
		return err
	}
	return e.Context.Err()
}

// Wait returns the job's error once it has finished, or that of ctx, which leaves the job running.
func (j *Job) Wait(ctx context.Context) error {
	for {
		if finished, err := j.Test(); finished {
			return err
		}
		if ctx.Done() != nil {
			select {
			case <-j.done:
				continue
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		// A waiter that has no deadline saves two thread switches by doing the work itself.
		taken, err := j.queue.turn.await(ctx, j.done)
		if err != nil {
			return err
		}
		if taken {
			for finished, _ := j.Test(); !finished; finished, _ = j.Test() {
				j.queue.runNext(ctx)
			}
			j.queue.Leave()
		}
	}
}
