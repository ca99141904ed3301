// Package membership gives a job one ordered log. It does no I/O and reads no clock.
package membership

// Member is one incarnation of a rank. A process that is evicted and returns is another member.
type Member struct {
	Rank int
	// ID is random.
	ID uint64
}

// Resident is a member of a view.
type Resident struct {
	Member
	// Since is the index of the entry that admitted it, or 0 for a founder.
	Since uint64
}

// Kind says what an entry does.
type Kind uint8

// The kinds of entries.
const (
	// Evict takes Subject out of the job.
	Evict Kind = iota + 1
	// Admit brings Subject into it.
	Admit
	// Note carries Body, which only the groups understand.
	Note
)

// Entry is one step of the log.
type Entry struct {
	// Index counts from 1.
	Index   uint64
	Kind    Kind
	Author  Member
	Subject Member `json:",omitzero"`
	// Cause says why Subject was evicted, as in "its process ended".
	Cause string `json:",omitempty"`
	Topic string `json:",omitempty"`
	Body  []byte `json:",omitempty"`
}
