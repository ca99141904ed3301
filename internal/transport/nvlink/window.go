// Package nvlink is the transport for GPU memory that peers can map: over NVLink, over PCIe, or on
// one GPU that several ranks share. Kernels do the putting, signalling and waiting. This package
// gives them their peers' windows, and tells them of losses through pinned memory.
package nvlink

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"

	"github.com/mooncake-go/mooncake/internal/cuda"
	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/node"
)

// linkBytes at the start of each allocation hold its owner's layout.Link. The window follows.
const linkBytes = 16 << 10

// Window is one rank's access to the GPU windows of a team. Map, Share and Close must not run
// at the same time as each other.
type Window struct {
	team     *node.Team
	topic    string
	device   *cuda.Device
	mappings []cuda.Mapping
	gpus     []gpuCard
	stop     []func()

	mu      sync.Mutex
	pinned  []byte
	status  *layout.Status
	reports uint64
}

type gpuCard struct {
	uuid            string
	multiprocessors int
}

// Open makes this rank's window of size zeroed bytes, and offers it to the peers without waiting
// for them. A failure abandons the team. It may be called while a stream is being captured.
func Open(team *node.Team, device *cuda.Device, topic string, size int) (*Window, error) {
	w := &Window{
		team: team, topic: topic, device: device,
		mappings: make([]cuda.Mapping, team.Size()), gpus: make([]gpuCard, team.Size()),
	}
	if err := w.create(size); err != nil {
		return nil, team.Abandon(errors.Join(err, w.Close()))
	}
	w.stop = []func(){team.Watch(w.tellKernels), team.Patrol(func() { _ = w.Err() })}
	return w, nil
}

func (w *Window) create(size int) (err error) {
	var status uint64
	if w.pinned, status, err = w.device.Pin(); err != nil {
		return err
	}
	w.status = memfd.At[layout.Status](w.pinned, 0)
	own, file, err := w.device.CreateShared(linkBytes + size)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	rank := w.team.Rank()
	w.mappings[rank], w.gpus[rank] = own, gpuCard{w.device.UUID, w.device.Multiprocessors}
	link := layout.Link{Status: layout.Ptr[layout.Status](status), Attempt: uint64(w.team.View().Attempt)}
	link.Windows[rank] = layout.Ptr[byte](w.Local())
	if err := errors.Join(w.device.Setup.Fill(own.Address, 0, own.Size), cuda.Store(w.device.Setup, own.Address, &link)); err != nil {
		return err
	}
	w.team.Offer(node.Offer{Topic: w.topic, Note: fmt.Sprintln(w.device.UUID, w.device.Multiprocessors, own.Size), File: file})
	return nil
}

// Map makes the windows of peers reachable through the link, waiting for each to open its own.
// Those that are mapped already cost nothing. A failure abandons the team.
func (w *Window) Map(ctx context.Context, peers ...int) error {
	for _, peer := range peers {
		if w.mappings[peer].Address != 0 {
			continue
		}
		if err := w.mapPeer(ctx, peer); err != nil {
			return w.team.Abandon(err)
		}
	}
	return nil
}

func (w *Window) mapPeer(ctx context.Context, peer int) error {
	offer, err := w.team.Take(ctx, peer, w.topic)
	if err != nil {
		return err
	}
	defer func() { _ = offer.File.Close() }()
	var size int
	own := w.mappings[w.team.Rank()]
	if _, err := fmt.Sscan(offer.Note, &w.gpus[peer].uuid, &w.gpus[peer].multiprocessors, &size); err != nil || size != own.Size {
		return fmt.Errorf("mooncake: the GPU window of rank %d has %d bytes, and ours %d", peer, size, own.Size)
	}
	if w.mappings[peer], err = w.device.MapShared(offer.File, size); err != nil {
		return fmt.Errorf("mooncake: cannot map the memory of rank %d: its GPU must be visible to this "+
			"process, with peer access from ours: %w", peer, err)
	}
	table, _ := reflect.TypeFor[layout.Link]().FieldByName("Windows")
	address := w.mappings[peer].Address + linkBytes
	return cuda.Store(w.device.Setup, own.Address+uint64(table.Offset)+8*uint64(peer), &address)
}

// Link returns the address that kernels take to find every window.
func (w *Window) Link() layout.Ptr[layout.Link] {
	return layout.Ptr[layout.Link](w.mappings[w.team.Rank()].Address)
}

// Local returns the address of this rank's window.
func (w *Window) Local() uint64 { return uint64(w.Link()) + linkBytes }

// Share returns how many multiprocessors each rank can count on: the blocks of ranks that wait for
// each other must all fit on their GPUs together. Once all are mapped, it is the same on all ranks.
func (w *Window) Share() int {
	sharers, share := map[gpuCard]int{}, w.device.Multiprocessors
	for _, gpu := range w.gpus {
		if gpu.uuid != "" {
			sharers[gpu]++
			share = min(share, gpu.multiprocessors/sharers[gpu])
		}
	}
	return max(1, share)
}

// Close unmaps the windows. Peers keep their own mappings. No kernel may still use the link, and
// no graph that holds one may be launched again.
func (w *Window) Close() error {
	for _, stop := range w.stop {
		stop()
	}
	var err error
	for _, mapping := range w.mappings {
		err = errors.Join(err, mapping.Unmap())
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.pinned != nil {
		w.device.Unpin(w.pinned)
	}
	w.pinned, w.status = nil, nil
	return err
}
