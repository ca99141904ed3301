package membership

import "cmp"

// Envelope is a message to send.
type Envelope struct {
	To      Member
	Message Message
}

// Verb says what a message is for.
type Verb uint8

// The verbs. A leader sends the first three, and the next three answer it.
const (
	// Collect asks for what the receiver holds, and for a promise to refuse lower ballots.
	Collect Verb = iota + 1
	// Propose asks the receiver to hold Entries in place of what it held.
	Propose
	// Commit only carries Applied.
	Commit
	Promise
	Accept
	Refuse
	// Report only carries the sender's findings and wishes.
	Report
	// Gone tells the receiver that the log has evicted it.
	Gone
	// Left says that the sender is out for good.
	Left
)

// Message is what one machine tells another. The shell passes it on unread.
type Message struct {
	Verb Verb
	// Applied is the sender's applied index. Every member of the sender's view holds the entries
	// up to there, so this number is all that one needs to catch up.
	Applied uint64 `json:",omitempty"`
	// Base is the state at Applied, for a receiver that is not in that view.
	Base   *Snapshot `json:",omitempty"`
	Ballot Ballot    `json:",omitzero"`
	// Entries are proposed or, in a Promise, held since the ballot HeldAt.
	Entries []Entry `json:",omitempty"`
	HeldAt  Ballot  `json:",omitzero"`
	Cause   string  `json:",omitempty"`
	Findings
	Wishes
}

// Findings are what the sender knows of others' health.
type Findings struct {
	Ended []Departure `json:",omitempty"`
	// Silent has the IDs of those that it does not hear.
	Silent []uint64 `json:",omitempty"`
	// Broken has those of Silent that stay in the view, presumably because the leader hears them.
	Broken []uint64 `json:",omitempty"`
}

// Wishes are the entries that a member waits for.
type Wishes struct {
	Evictions []Departure `json:",omitempty"`
	Posts     []Post      `json:",omitempty"`
}

// Departure is a member with the reason for its going.
type Departure struct {
	Member
	Cause string
}

// Post is a note that is not in the log yet.
type Post struct {
	Topic string
	Body  []byte
}

// Snapshot is what a joiner needs in place of the earlier entries.
type Snapshot struct {
	View   []Resident
	Former []Departure
}

// Ballot orders proposals. A leader collects once for each Round, and counts its proposals in Turn.
type Ballot struct {
	Round  uint64
	Leader uint64
	Turn   uint64
}

func (b Ballot) before(other Ballot) bool {
	return cmp.Or(cmp.Compare(b.Round, other.Round), cmp.Compare(b.Leader, other.Leader), cmp.Compare(b.Turn, other.Turn)) < 0
}
