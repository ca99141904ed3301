package main

// #include "mooncake.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

type work struct {
	*pg.Work
	group         *pg.Group
	onGPU, silent bool
	// from and to enclose GPU collectives. Host collectives add to losses instead.
	from, to pg.Mark
	losses   losses
	// cancel is set for work that must end with an interrupted wait. A receive that stayed posted
	// would take the message of a later one.
	cancel context.CancelFunc

	settling sync.Once
	outcome  error
}

func newWork(group C.mooncake_handle, b *C.mooncake_batch) *work {
	return &work{group: groupOn(group, b.stream), onGPU: b.stream.device != tensor.Host, silent: bool(b.silent)}
}

// raised returns what the caller gets of an error of the work. A work has one error, and keeps it.
func (w *work) raised(err error) error {
	if !w.silent || err == nil || !hasResult(w.group, err) {
		return err
	}
	w.settling.Do(func() { w.outcome = silence(w.group, err, w.onGPU) })
	return w.outcome
}

func (w *work) wait(ctx context.Context) error {
	err := w.Wait(ctx)
	if errors.Is(err, errInterrupted) && w.cancel != nil {
		w.cancel()
		return w.Wait(context.Background())
	}
	return err
}

//export mooncake_post
func mooncake_post(group C.mooncake_handle, b *C.mooncake_batch, kind C.mooncake_kind, peer, tag C.int64_t) C.mooncake_handle {
	w := newWork(group, b)
	g, ctx := w.group, caller
	if b.calls.kind == C.MOONCAKE_REFUSE {
		refuse := g.RefuseRecv
		if kind == C.MOONCAKE_SEND {
			refuse = g.RefuseSend
		}
		_ = refuse(ctx, int(peer), int(tag), refusalOf(b.calls))
		return 0
	}
	if !w.onGPU {
		ctx, w.cancel = context.WithCancel(context.Background())
	}
	if data := (*batch)(b).one(&b.calls.input); kind == C.MOONCAKE_SEND {
		w.Work = pg.ISend(ctx, g, data, int(peer), int(tag))
	} else {
		w.Work = pg.IRecv(ctx, g, data, int(peer), int(tag))
	}
	return newHandle(w)
}

//export mooncake_work_test
func mooncake_work_test(handle C.mooncake_handle, finished *C.bool) C.mooncake_status {
	w := objectOf[work](handle)
	done, err := w.Test()
	*finished = C.bool(done)
	return statusOf(w.raised(err))
}

//export mooncake_work_wait
func mooncake_work_wait(handle C.mooncake_handle, timeoutMS C.int64_t, finished *C.bool) C.mooncake_status {
	w := objectOf[work](handle)
	ctx, cancel := callerWithin(timeoutMS)
	defer cancel()
	if timeoutMS >= 0 {
		// The deadline comes first, and leaves a transfer posted, however short the group's timeout is.
		ctx = pg.WithTimeout(ctx, milliseconds(timeoutMS)+time.Minute)
	}
	err := w.wait(ctx)
	done, own := w.Test()
	if *finished = C.bool(done); done {
		return statusOf(w.raised(own))
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("mooncake: timed out: the wait's timeout of %s has passed, and the work goes on", milliseconds(timeoutMS))
	}
	return statusOf(err)
}

//export mooncake_work_join
func mooncake_work_join(handle C.mooncake_handle, stream C.mooncake_stream) C.mooncake_status {
	w := objectOf[work](handle)
	return statusOf(w.raised(w.Join(caller, streamOf(stream))))
}

//export mooncake_work_follow
func mooncake_work_follow(handle C.mooncake_handle, stream C.mooncake_stream) C.mooncake_status {
	return statusOf(objectOf[work](handle).Follow(caller, streamOf(stream)))
}

//export mooncake_work_source
func mooncake_work_source(handle C.mooncake_handle) C.int64_t {
	return C.int64_t(objectOf[work](handle).Source())
}

//export mooncake_work_report
func mooncake_work_report(handle C.mooncake_handle, report *C.mooncake_report) C.mooncake_status {
	w := objectOf[work](handle)
	waited := w.wait(caller)
	done, err := w.Test()
	if !done {
		return statusOf(waited)
	}
	lost := cmp.Or(w.losses.all, w.Lost())
	if w.from != w.to {
		lost = w.group.LostBetween(w.from, w.to)
	}
	if lost == nil && lossOf(w.group, err) != nil {
		// It is that of another GPU call, and goes to whichever call first finds it.
		if err = w.raised(err); err != nil {
			return statusOf(err)
		}
	}
	report.succeeded, report.capacity = err == nil && lost == nil, C.int64_t(w.group.Capacity())
	if report.lost = (C.mooncake_ranks{}); lost != nil {
		report.lost = exportRanks(lost.Ranks)
	}
	return statusOf(nil)
}

//export mooncake_work_notify
func mooncake_work_notify(handle C.mooncake_handle, listener C.mooncake_listener, token C.uintptr_t) {
	objectOf[work](handle).Notify(func(error) { tell(listener, token) })
}
