package rendezvous

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"unicode"
)

// settings is what a launcher tells a rank.
type settings struct {
	rank, size, localRank int
	address               string
	useAgentStore         bool
	restartCount          int
	replacement           bool
}

// readSettings reports every bad variable at once.
func readSettings(getenv func(string) string) (settings, error) {
	env := environment{getenv: getenv}
	var s settings
	s.size = env.integer("WORLD_SIZE", 1, math.MaxInt32)
	maxRank := s.size - 1
	if s.size == 0 { // WORLD_SIZE is bad, which is no fault of RANK
		maxRank = math.MaxInt32
	}
	s.rank = env.integer("RANK", 0, maxRank)
	s.localRank = env.optionalCount("LOCAL_RANK", s.rank)
	s.address = net.JoinHostPort(env.host("MASTER_ADDR"), strconv.Itoa(env.integer("MASTER_PORT", 1, math.MaxUint16)))
	if s.useAgentStore = env.flag("TORCHELASTIC_USE_AGENT_STORE"); s.useAgentStore {
		s.restartCount = env.optionalCount("TORCHELASTIC_RESTART_COUNT", 0)
	}
	s.replacement = env.flag("MOONCAKE_REPLACEMENT")
	return s, errors.Join(env.errs...)
}

// An environment parses variables and collects the errors. A blank variable counts as unset.
type environment struct {
	getenv func(string) string
	errs   []error
}

func (e *environment) text(name string) string { return strings.TrimSpace(e.getenv(name)) }

func (e *environment) reject(name, want string) {
	found := "not set"
	if e.text(name) != "" {
		found = strconv.Quote(e.getenv(name))
	}
	e.errs = append(e.errs, fmt.Errorf("%s is %s: want %s", name, found, want))
}

func (e *environment) integer(name string, lowest, highest int) int {
	value, err := strconv.Atoi(e.text(name))
	if err == nil && lowest <= value && value <= highest {
		return value
	}
	if highest == math.MaxInt32 && value <= highest {
		e.reject(name, fmt.Sprintf("an integer, %d or more", lowest))
	} else {
		e.reject(name, fmt.Sprintf("an integer from %d to %d", lowest, highest))
	}
	return 0
}

func (e *environment) optionalCount(name string, fallback int) int {
	if e.text(name) == "" {
		return fallback
	}
	return e.integer(name, 0, math.MaxInt32)
}

func (e *environment) flag(name string) bool {
	switch strings.ToLower(e.text(name)) {
	case "true", "1":
		return true
	case "false", "0", "":
	default:
		e.reject(name, "True, False, 1 or 0")
	}
	return false
}

func (e *environment) host(name string) string {
	host := e.text(name)
	literal := host
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		literal = host[1 : len(host)-1]
	}
	if _, err := netip.ParseAddr(literal); err == nil {
		return literal
	}
	if host == "" || strings.ContainsFunc(host, isForeignToHostName) {
		e.reject(name, "a host name or an IP address, with no port or scheme")
	}
	return host
}

func isForeignToHostName(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune(".-_", r)
}
