package rendezvous

import (
	"errors"
	"time"
)

// A request is a query byte and its arguments. Integers are little-endian, and keys, values and
// lists start with a 64-bit length. Replies have no header and no way to carry an error, so a
// server refuses a request by closing the connection.
type query uint8

const (
	queryValidate   query = iota // magic -> nothing; opens every connection
	querySet                     // key, value -> nothing
	queryCompareSet              // key, expected, desired -> value
	queryGet                     // key -> value
	queryAdd                     // key, delta -> sum
	queryCheck                   // keys -> replyReady or replyNotReady
	queryWait                    // keys -> replyStopWaiting, once all exist
	queryNumKeys                 // -> count
	queryDelete                  // key -> count deleted
	queryAppend                  // key, value -> nothing
	queryMultiGet                // keys -> a value each
	queryMultiSet                // (key, value) pairs -> nothing
	queryCancelWait              // -> replyWaitCanceled, possibly after a replyStopWaiting
	queryPing                    // nonce -> nonce
	queryQueuePush               // key, value -> nothing
	queryQueuePop                // key -> length before, then a value unless that is 0
	queryQueueLen                // key -> length
	queryListKeys                // -> keys
	queryBarrier                 // key, size -> replyStopWaiting, once size callers have come
)

const (
	replyReady    byte = 0
	replyNotReady byte = 1

	replyStopWaiting  byte = 0
	replyWaitCanceled byte = 1
)

const (
	validationMagic uint32 = 0x3C85F7CE

	// userKeyPrefix goes before every key that a client is given, which keeps joinCountKey apart.
	userKeyPrefix = "/"
	// joinCountKey counts the ranks that have connected. The hosting rank waits for it to fill.
	joinCountKey = "init/"

	handshakeTimeout = 10 * time.Second
)

// Limits on what crosses the wire. A [Client] refuses a call that exceeds one with [ErrTooLarge],
// and a [Server] closes the connection.
const (
	// MaxKeyBytes bounds a key. With the byte that clients put before it, this is PyTorch's limit.
	MaxKeyBytes = maxWireKeyBytes - len(userKeyPrefix)
	// MaxValueBytes bounds a value in a request, as in PyTorch. Appending can build a longer one.
	MaxValueBytes = 8 << 20
	// MaxKeysPerCall bounds the keys that one request names.
	MaxKeysPerCall = 128 << 10
	// MaxMessageBytes bounds the keys and values of one request, or of one reply that a [Client]
	// reads, taken together. It also bounds a value built by appending.
	MaxMessageBytes = 256 << 20

	maxWireKeyBytes = 8 << 10
	maxListedKeys   = 16 << 20
)

var (
	// ErrTooLarge reports a key, value or list that exceeds this package's limits.
	ErrTooLarge = errors.New("too large")
	// ErrClosed reports a call on a [Client] that was closed before or during it.
	ErrClosed = errors.New("client is closed")

	errProtocol = errors.New("peer does not follow the TCPStore protocol")
)
