// Package logging builds the library's logger.
package logging

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const levelVariable = "MOONCAKE_LOG_LEVEL"

// FromEnv returns a logger that writes to standard error at the level that the environment names.
func FromEnv() (*zap.Logger, error) {
	name := cmp.Or(strings.ToLower(strings.TrimSpace(os.Getenv(levelVariable))), "info")
	level, err := zapcore.ParseLevel(name)
	if err != nil {
		return nil, fmt.Errorf("mooncake: %s is %q: use debug, info, warn or error", levelVariable, name)
	}
	encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), level)).Named("mooncake"), nil
}
