// Package pg runs collectives, sends and receives among the ranks of a group.
//
// A call takes Go slices, or tensor.View values for GPU and foreign memory. Every rank of a group
// makes the same collectives in the same order. On the host a call blocks, on its caller's
// goroutine, until it has finished on this rank. On a group from [Group.On] it is put on a CUDA
// stream, returns at once and can be captured in a graph. [Group.Start] runs calls in the background.
//
// # Errors
//
// After an [ArgumentError] or a [MismatchError] no output has been written, and the group stays
// usable. A rank that refuses its own arguments fails its peers' call with a MismatchError. The
// exception is host memory on a GPU handle, or the reverse: see [GroupConfig].
//
// A collective that returns a [LostError] has finished over the survivors, which all get that error
// and go on. After a [TimeoutError] its output is undefined, and the group stays usable. A rank whose
// context ends in a collective leaves the group. One that gets an [InactiveError] can [Group.Join].
//
// A GPU call that fails after it has returned gives its error to the first later call, Wait or
// Synchronize that finds it. That later call is still enqueued, so the ranks stay in step.
package pg
