// Both ends of the benchmark of secrets. `serve` prints the ports of a TLS server without HTTP/2 and of one with it,
// and ends with its input.
// `requests` and `events` are clients that take a URL, an HTTP version and a count, and print a median in milliseconds.
package main

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sort"
	"strconv"
	"strings"
	"time"
)

// The size of a small answer of an API.
var page = []byte(strings.Repeat("x", 1024))

func check[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func serve() {
	http.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+os.Getenv("KEY") {
			w.WriteHeader(http.StatusUnauthorized)
		} else if r.URL.Path == "/requests" {
			w.Write(page)
		} else {
			w.Header().Set("Content-Type", "text/event-stream")
			for r.Context().Err() == nil {
				// Everything has gone idle by then, as it has between a model's tokens.
				time.Sleep(2 * time.Millisecond)
				fmt.Fprintf(w, "data: %d\n\n", time.Now().UnixNano())
				w.(http.Flusher).Flush()
			}
		}
	})
	withoutHTTP2 := map[string]func(*http.Server, *tls.Conn, http.Handler){}
	for _, server := range []*http.Server{{TLSNextProto: withoutHTTP2}, {}} {
		listener := check(net.Listen("tcp", "127.0.0.1:0"))
		go server.ServeTLS(listener, "server.pem", "server.key")
		fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	}
	io.Copy(io.Discard, os.Stdin)
}

func measure(work string, origin string, version int, count int) {
	transport := &http.Transport{ForceAttemptHTTP2: version == 2, TLSClientConfig: &tls.Config{}}
	get := func() io.ReadCloser {
		request := check(http.NewRequest("GET", origin+"/"+work, nil))
		request.Header.Set("Authorization", "Bearer "+os.Getenv("KEY"))
		response := check(transport.RoundTrip(request))
		if response.StatusCode != http.StatusOK || response.ProtoMajor != version {
			log.Fatal(response.Proto, " ", response.Status)
		}
		return response.Body
	}
	sample := func() time.Duration {
		start := time.Now()
		check(io.ReadAll(get()))
		return time.Since(start)
	}
	if work == "events" {
		stream := bufio.NewReader(get())
		sample = func() time.Duration {
			check(stream.Peek(1))
			arrived, sent := time.Now(), int64(0)
			check(fmt.Fscanf(stream, "data: %d\n\n", &sent))
			return arrived.Sub(time.Unix(0, sent))
		}
	}
	samples := make([]float64, count)
	for index := range samples {
		samples[index] = sample().Seconds() * 1000
	}
	sort.Float64s(samples)
	fmt.Println(samples[count/2])
}

func main() {
	if os.Args[1] == "serve" {
		serve()
	} else {
		measure(os.Args[1], os.Args[2], check(strconv.Atoi(os.Args[3])), check(strconv.Atoi(os.Args[4])))
	}
}
