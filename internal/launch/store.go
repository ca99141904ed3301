package launch

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/mooncake-go/mooncake/rendezvous"
)

// Store is a job's store, outside its ranks.
type Store struct {
	*rendezvous.Server
	// Variables holds, as NAME=value, what leads a Go or PyTorch rank to it.
	Variables []string
}

// ListenStore serves a store on address. It warns if other hosts may reach it.
func ListenStore(address string, warnings io.Writer) (*Store, error) {
	// To the net package, a missing host means every interface. That must be asked for by name.
	host, port, err := net.SplitHostPort(strings.TrimSpace(address))
	if err != nil || host == "" || port == "" {
		return nil, fmt.Errorf("--listen is %q: want host:port, as in 127.0.0.1:29500", address)
	}
	server, err := rendezvous.Listen(net.JoinHostPort(host, port))
	if err != nil {
		return nil, fmt.Errorf("--listen: %w", err)
	}
	bound := server.Addr().(*net.TCPAddr).AddrPort()
	ip := bound.Addr().Unmap()
	if !ip.IsLoopback() {
		_, _ = fmt.Fprintf(warnings, "mooncake: warning: whoever can reach %s can join the job\n", server.Addr())
	}
	if host = ip.String(); ip.IsUnspecified() {
		if host, err = os.Hostname(); err != nil {
			return nil, errors.Join(err, server.Close())
		}
	}
	return &Store{server, []string{
		"MASTER_ADDR=" + host, "MASTER_PORT=" + strconv.Itoa(int(bound.Port())), "TORCHELASTIC_USE_AGENT_STORE=True",
	}}, nil
}
