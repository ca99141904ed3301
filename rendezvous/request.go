package rendezvous

import "fmt"

// A request holds one query and its arguments, each kind in wire order.
type request struct {
	query  query
	keys   []string
	values [][]byte
	number int64 // the magic, nonce, delta or barrier size
}

// opening is the first request on every connection.
var opening = request{query: queryValidate, number: int64(validationMagic)}

type layout uint8

const (
	layoutEmpty layout = iota
	layoutWord
	layoutKeyValues // one key, then any values
	layoutKeyNumber
	layoutKeyList
	layoutPairList
)

// shapes gives each query's arguments, so that readRequest and write cannot disagree.
var shapes = [...]struct {
	layout layout
	values int
}{
	queryValidate:   {layout: layoutWord},
	querySet:        {layout: layoutKeyValues, values: 1},
	queryCompareSet: {layout: layoutKeyValues, values: 2},
	queryGet:        {layout: layoutKeyValues},
	queryAdd:        {layout: layoutKeyNumber},
	queryCheck:      {layout: layoutKeyList},
	queryWait:       {layout: layoutKeyList},
	queryNumKeys:    {layout: layoutEmpty},
	queryDelete:     {layout: layoutKeyValues},
	queryAppend:     {layout: layoutKeyValues, values: 1},
	queryMultiGet:   {layout: layoutKeyList},
	queryMultiSet:   {layout: layoutPairList},
	queryCancelWait: {layout: layoutEmpty},
	queryPing:       {layout: layoutWord},
	queryQueuePush:  {layout: layoutKeyValues, values: 1},
	queryQueuePop:   {layout: layoutKeyValues},
	queryQueueLen:   {layout: layoutKeyValues},
	queryListKeys:   {layout: layoutEmpty},
	queryBarrier:    {layout: layoutKeyNumber},
}

func readRequest(in *decoder) (request, error) {
	in.startMessage()
	r := request{query: query(in.byte())}
	if int(r.query) >= len(shapes) {
		return request{}, fmt.Errorf("%w: unknown query %d", errProtocol, r.query)
	}
	switch shape := shapes[r.query]; shape.layout {
	case layoutEmpty:
	case layoutWord:
		r.number = int64(in.uint32())
	case layoutKeyValues:
		r.keys = []string{in.key()}
		for range shape.values {
			r.values = append(r.values, in.bytes(MaxValueBytes))
		}
	case layoutKeyNumber:
		r.keys = []string{in.key()}
		r.number = in.int64()
	case layoutKeyList:
		r.keys = in.keys(MaxKeysPerCall)
	case layoutPairList:
		for count := in.length(MaxKeysPerCall); len(r.keys) < count && in.err == nil; {
			r.keys = append(r.keys, in.key())
			r.values = append(r.values, in.bytes(MaxValueBytes))
		}
	}
	return r, in.err
}

func (r request) write(out encoder) {
	out.byte(byte(r.query))
	switch shapes[r.query].layout {
	case layoutEmpty:
	case layoutWord:
		out.uint32(uint32(r.number))
	case layoutKeyValues:
		out.key(r.keys[0])
		for _, value := range r.values {
			out.bytes(value)
		}
	case layoutKeyNumber:
		out.key(r.keys[0])
		out.int64(r.number)
	case layoutKeyList:
		out.keys(r.keys)
	case layoutPairList:
		out.length(len(r.keys))
		for i, key := range r.keys {
			out.key(key)
			out.bytes(r.values[i])
		}
	}
}

// checkLimits names the limit that a server would enforce by hanging up without a reason.
func (r request) checkLimits() error {
	if len(r.keys) > MaxKeysPerCall {
		return fmt.Errorf("a list of %d keys is %w: the limit is %d", len(r.keys), ErrTooLarge, MaxKeysPerCall)
	}
	totalBytes := 0
	for _, key := range r.keys {
		if len(key) > maxWireKeyBytes {
			return tooLarge("key", len(key)-len(userKeyPrefix), MaxKeyBytes)
		}
		totalBytes += len(key)
	}
	for _, value := range r.values {
		if len(value) > MaxValueBytes {
			return tooLarge("value", len(value), MaxValueBytes)
		}
		totalBytes += len(value)
	}
	if totalBytes > MaxMessageBytes {
		return tooLarge("request", totalBytes, MaxMessageBytes)
	}
	return nil
}

func tooLarge(what string, sizeBytes, limitBytes int) error {
	return fmt.Errorf("a %s of %d bytes is %w: the limit is %d", what, sizeBytes, ErrTooLarge, limitBytes)
}
