package simulator

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/reduce"
	"github.com/mooncake-go/mooncake/internal/roster"
)

// outcome is what all ranks that return from a call must share, even those that are evicted by then.
type outcome struct {
	Error string
	Mask  []int
	// Members and Lost are set if the call ran to its end.
	Members, Lost []int
}

// verdict is the outcome of the first rank that returned, with its result if that is everyone's.
type verdict struct {
	outcome
	by     string
	result []float64
}

func (r *rank) checkOutcome(m *memory, err error) {
	got := r.outcomeOf(err)
	first := r.verdicts[r.call]
	if first == nil {
		first = &verdict{got, r.process.String(), nil}
		r.verdicts[r.call] = first
	}
	if !r.finished && r.changed {
		// The mask has not followed this call, and those who made a change or joined by it are ahead.
		got.Mask = first.Mask
	}
	if !reflect.DeepEqual(got, first.outcome) {
		r.fail("two outcomes of call %d: %v has %+v, and %s had %+v", r.call, r.process, got, first.by, first.outcome)
	}
	if !r.finished {
		r.checkFailure(m, err)
		return
	}
	r.checkLosses(got)
	if (m.fromRoot() || m.toRoot()) && !slices.Contains(got.Members, m.root) {
		if lost, ok := errors.AsType[*fault.LostError](err); !ok || lost.Root != m.fromRoot() || !slices.Contains(lost.Ranks, m.root) {
			r.fail("call %d lost its root, and %v has the error %v", r.call, r.process, err)
		}
		return
	}
	if odd := r.script[r.call].odd; slices.Contains(got.Members, odd) && len(got.Members) > 1 {
		r.fail("call %d succeeds on %v, though rank %d made another", r.call, r.process, odd)
	}
	r.checkOutputs(m, got.Members)
	if m.kind == collective.AllReduce {
		if first.result != nil && !slices.Equal(first.result, m.outputs[0]) {
			r.fail("two outcomes of call %d: %v has other bits than %s", r.call, r.process, first.by)
		}
		first.result = m.outputs[0]
	}
}

func (r *rank) outcomeOf(err error) outcome {
	o := outcome{Mask: slices.DeleteFunc(upTo(r.capacity), func(rank int) bool { return !r.mask.Active(rank) })}
	if r.finished {
		o.Members = r.roster.View(roster.Host).Members
	}
	// The cause of a loss is the first that each rank heard of.
	if lost, ok := errors.AsType[*fault.LostError](err); ok {
		o.Lost = lost.Ranks
	} else if err != nil {
		o.Error = err.Error()
	}
	return o
}

// checkFailure checks that a call which did not run to its end had a reason.
func (r *rank) checkFailure(m *memory, err error) {
	mismatch, mismatched := errors.AsType[*fault.MismatchError](err)
	late, timedOut := errors.AsType[*fault.TimeoutError](err)
	switch {
	case timedOut:
		r.timeouts--
		if r.gentle && slices.ContainsFunc(late.Ranks, func(rank int) bool { return !r.slow[rank] }) {
			r.fail("call %d blames a rank that was never slow: %v", r.call, err)
		}
	case mismatched && slices.Contains(mismatch.Ranks[:], r.script[r.call].odd):
		if fresh := r.script[r.call].prepare(r); !reflect.DeepEqual(m.outputs, fresh.outputs) {
			r.fail("call %d is mismatched, but wrote an output of %v", r.call, r.process)
		}
	case err != nil || m.kind != collective.Refused:
		r.fail("call %d of %v ends for no reason: %v", r.call, r.process, err)
	}
}

func (r *rank) checkRemoval(err error) {
	if r.gentle && !r.dismissed[r.number] {
		r.fail("%v should have gone on, but has %v", r.process, err)
	}
}

// checkLosses checks that the mask and the error tell of every rank that has gone since the last call.
func (r *rank) checkLosses(o outcome) {
	if !slices.Contains(o.Members, r.number) || !r.keepLost && !slices.Equal(o.Mask, o.Members) {
		r.fail("call %d leaves %v with %+v", r.call, r.process, o)
	}
	var before []int
	if r.seat.Since == 0 {
		before = upTo(r.record.founders)
	}
	for _, earlier := range r.verdicts[:r.call] {
		if earlier != nil && earlier.Members != nil {
			before = earlier.Members
		}
	}
	for rank := range r.capacity {
		stays, reported := slices.Contains(o.Members, rank), slices.Contains(o.Lost, rank)
		if stays && reported || slices.Contains(before, rank) && !stays && !reported && !r.dismissed[rank] {
			r.fail("call %d misreports rank %d: %v has %+v after %v", r.call, rank, r.process, o, before)
		}
	}
}

// checkOutputs checks that no input of a member is lost, and that nothing else is written.
func (r *rank) checkOutputs(m *memory, members []int) {
	own, fresh := r.number, r.script[r.call].prepare(r)
	if !m.inPlace && !slices.EqualFunc(m.inputs, fresh.inputs, slices.Equal) {
		r.fail("call %d wrote an input of %v", r.call, r.process)
	}
	for from, output := range m.outputs {
		want := fresh.outputs[from]
		switch {
		case m.toRoot() && own != m.root:
		case m.reduces():
			if problem := m.checkSum(output, own, members, r.capacity); problem != "" {
				r.fail("a lost input: in call %d over %v, %v has %s", r.call, members, r.process, problem)
			}
			continue
		case m.fromRoot():
			want = m.given(m.root, own)
		case slices.Contains(members, from):
			want = m.given(from, own)
		case slices.ContainsFunc(r.roster.View(roster.Host).Vacated, func(a roster.Absence) bool { return a.Seat.Rank == from }):
			clear(want)
		}
		if !slices.Equal(output, want) {
			r.fail("a lost input: in call %d over %v, output %d of %v is wrong", r.call, members, from, r.process)
		}
	}
}

// checkSum wants in each element the term of every member, and of any other rank its term or none.
func (s shape) checkSum(output []float64, own int, members []int, capacity int) (problem string) {
	var required uint
	for _, member := range members {
		required |= 1 << member
	}
	present := required
	for at, got := range output {
		for tried := 0; s.sum(present, own, at) != got; tried++ {
			if present = uint(tried) | required; tried == 1<<capacity {
				return fmt.Sprintf("%v at element %d, where the members' terms give %v", got, at, s.sum(required, own, at))
			}
		}
	}
	return ""
}

func (s shape) sum(givers uint, to, at int) (sum float64) {
	var terms float64
	for from := 0; givers>>from != 0; from++ {
		if givers>>from&1 != 0 {
			sum, terms = sum+s.term(from, to, at), terms+1
		}
	}
	switch s.op {
	case reduce.Avg:
		return sum / terms
	case reduce.PremulSum:
		return 2 * sum
	}
	return sum
}
