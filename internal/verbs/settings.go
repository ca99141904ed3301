package verbs

import (
	"errors"
	"fmt"
	"os"
	"strconv"
)

// ErrBadSetting is wrapped by the error for an environment variable whose value a port cannot use.
var ErrBadSetting = errors.New("bad setting")

// settings is what a network's operator may ask of its traffic.
type settings struct {
	trafficClass, serviceLevel uint8
	partition                  uint16
}

// readSettings is for a port whose table has that many P_Keys.
func readSettings(partitions uint16) (s settings, err error) {
	read := func(variable string, most uint64) uint64 {
		setting := os.Getenv(variable)
		value, malformed := strconv.ParseUint(setting, 10, 64)
		if setting != "" && (malformed != nil || value > most) {
			err = errors.Join(err, fmt.Errorf("%w: %s is %q, and must be from 0 to %d", ErrBadSetting, variable, setting, most))
		}
		return value
	}
	s.trafficClass = uint8(read("MC_IB_TC", 255))
	s.serviceLevel = uint8(read("MC_IB_SL", 15))
	s.partition = uint16(read("MC_PKEY_INDEX", uint64(max(partitions, 1)-1)))
	return s, err
}
