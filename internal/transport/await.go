package transport

import "time"

// Await asks done, ever less often, until it says yes or limit has passed.
func Await(limit time.Duration, done func() bool) {
	for began := time.Now(); !done() && time.Since(began) < limit; {
		time.Sleep(max(100*time.Microsecond, time.Since(began)/8))
	}
}
