package rendezvous

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
)

// firstChunkBytes is all that a length can make a decoder allocate before any data follows it.
const firstChunkBytes = 4 << 10

// A decoder reads the fields of messages. Its first error sticks, and later fields read as zero.
type decoder struct {
	source      *bufio.Reader
	budgetBytes int
	err         error
}

func newDecoder(source io.Reader) *decoder {
	return &decoder{source: bufio.NewReader(source), budgetBytes: MaxMessageBytes}
}

func (d *decoder) startMessage() { d.budgetBytes = MaxMessageBytes }

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}

func (d *decoder) fill(field []byte) {
	if d.err == nil {
		_, d.err = io.ReadFull(d.source, field)
	}
	if d.err != nil {
		clear(field)
	}
}

func (d *decoder) byte() byte {
	var field [1]byte
	d.fill(field[:])
	return field[0]
}

func (d *decoder) uint32() uint32 {
	var field [4]byte
	d.fill(field[:])
	return binary.LittleEndian.Uint32(field[:])
}

func (d *decoder) int64() int64 {
	var field [8]byte
	d.fill(field[:])
	return int64(binary.LittleEndian.Uint64(field[:]))
}

func (d *decoder) length(limit int) int {
	length := uint64(d.int64())
	if length > uint64(limit) {
		d.fail(fmt.Errorf("length %d is %w: the limit is %d", length, ErrTooLarge, limit))
		return 0
	}
	return int(length)
}

// bytes doubles its buffer as data arrives, so that a false length costs no memory.
func (d *decoder) bytes(limit int) []byte {
	length := d.length(min(limit, d.budgetBytes))
	d.budgetBytes -= length
	data := make([]byte, min(length, firstChunkBytes))
	d.fill(data)
	for len(data) < length && d.err == nil {
		grown := make([]byte, min(length, 2*len(data)))
		d.fill(grown[copy(grown, data):])
		data = grown
	}
	return data
}

func (d *decoder) key() string { return string(d.bytes(maxWireKeyBytes)) }

func (d *decoder) keys(limit int) []string {
	var keys []string
	for count := d.length(limit); len(keys) < count && d.err == nil; {
		keys = append(keys, d.key())
	}
	return keys
}

// An encoder writes the fields of messages. Its first error sticks, and flush returns it.
type encoder struct {
	sink *bufio.Writer
}

func newEncoder(sink io.Writer) encoder { return encoder{bufio.NewWriter(sink)} }

func (e encoder) flush() error { return e.sink.Flush() }

func (e encoder) raw(data []byte) { _, _ = e.sink.Write(data) }

func (e encoder) byte(value byte) { _ = e.sink.WriteByte(value) }

func (e encoder) uint32(value uint32) {
	e.raw(binary.LittleEndian.AppendUint32(e.sink.AvailableBuffer(), value))
}

func (e encoder) int64(value int64) {
	e.raw(binary.LittleEndian.AppendUint64(e.sink.AvailableBuffer(), uint64(value)))
}

func (e encoder) length(length int) { e.int64(int64(length)) }

func (e encoder) bytes(data []byte) {
	e.length(len(data))
	e.raw(data)
}

func (e encoder) key(key string) {
	e.length(len(key))
	_, _ = e.sink.WriteString(key)
}

func (e encoder) keys(keys []string) {
	e.length(len(keys))
	for _, key := range keys {
		e.key(key)
	}
}
