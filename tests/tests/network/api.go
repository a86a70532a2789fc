// An API that takes a key and gives it back in every way it can. It notes each request in ./seen, as a line of JSON,
// and runs until its input closes.
//
// Port 80 is plain, 443 has HTTP/2 and HTTP/1.1, 8443 has HTTP/1.1 alone, and 9443 has a certificate of its own making.
package main

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"crypto/tls"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
)

var released = make(chan bool)

// Sends each piece as a frame or a chunk of its own.
func send(w http.ResponseWriter, pieces ...[]byte) {
	for _, piece := range pieces {
		w.Write(piece)
		w.(http.Flusher).Flush()
	}
}

func compressed(kind string, plain string) []byte {
	var packed bytes.Buffer
	var writer io.WriteCloser = gzip.NewWriter(&packed)
	if kind == "deflate" {
		writer = zlib.NewWriter(&packed)
	}
	writer.Write([]byte(plain))
	writer.Close()
	return packed.Bytes()
}

// Answers each message before it reads the next, and compresses every other answer.
func grpc(w http.ResponseWriter, r *http.Request, key string) {
	w.Header().Set("Content-Type", "application/grpc")
	header := make([]byte, 5)
	for count := byte(0); ; count++ {
		if _, err := io.ReadFull(r.Body, header); err != nil {
			break
		}
		message := make([]byte, binary.BigEndian.Uint32(header[1:]))
		io.ReadFull(r.Body, message)
		answer := []byte(key + " " + string(message))
		if count%2 == 1 {
			answer = compressed("gzip", string(answer))
		}
		send(w, binary.BigEndian.AppendUint32([]byte{count % 2}, uint32(len(answer))), answer)
	}
	w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
	w.Header().Set(http.TrailerPrefix+"Grpc-Message", key)
}

// Sends the key in two fragments with a ping between them, and then gives one short frame back.
func websocket(w http.ResponseWriter, key string) {
	link, stream, _ := w.(http.Hijacker).Hijack()
	defer link.Close()
	frame := func(kind byte, content string) { link.Write(append([]byte{kind, byte(len(content))}, content...)) }
	fmt.Fprint(link, "HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
	frame(0x01, "<"+key[:12])
	frame(0x89, key)
	frame(0x80, key[12:]+">")
	header := make([]byte, 6)
	io.ReadFull(stream, header)
	content := make([]byte, header[1]&0x7f)
	io.ReadFull(stream, content)
	for index := range content {
		content[index] ^= header[2+index%4]
	}
	frame(0x81, string(content))
}

func answer(w http.ResponseWriter, r *http.Request) {
	key, query := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), r.URL.RawQuery
	switch r.URL.Path {
	case "/echo":
		w.Header().Set("X-Echo", key)
		w.Header().Set("X-"+key, "1")
		fmt.Fprintln(w, key, url.QueryEscape(key), base64.StdEncoding.EncodeToString([]byte("user:"+key)))
		send(w, nil)
		w.Header().Set(http.TrailerPrefix+"X-Last", key)
	case "/split":
		at, _ := strconv.Atoi(query)
		send(w, []byte("<"+key[:at]), []byte(key[at:]+">\n"))
	case "/compressed":
		w.Header().Set("Content-Encoding", query)
		for _, one := range compressed(query, "<"+key+">\n") {
			send(w, []byte{one})
		}
	case "/redirect":
		http.Redirect(w, r, query, http.StatusTemporaryRedirect)
	case "/events":
		w.Header().Set("Content-Type", "text/event-stream")
		send(w, []byte("data: first\n\n"))
		<-released
		send(w, []byte("data: second\n\n"))
	case "/release":
		released <- true
	case "/grpc":
		grpc(w, r, key)
	case "/socket":
		websocket(w, key)
	case "/endless":
		for r.Context().Err() == nil {
			send(w, make([]byte, 1<<16))
		}
	case "/raw":
		link, _, _ := w.(http.Hijacker).Hijack()
		text, _ := url.QueryUnescape(query)
		fmt.Fprint(link, strings.NewReplacer("KEY", key, "LONG", strings.Repeat("x", 1<<20)).Replace(text))
		link.Close()
	default:
		if _, _, hasLogin := r.BasicAuth(); strings.HasPrefix(r.URL.Path, "/private") && !hasLogin {
			w.Header().Set("WWW-Authenticate", "Basic realm=private")
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		http.FileServer(http.Dir("site")).ServeHTTP(w, r)
	}
}

func main() {
	seen, _ := os.Create("seen")
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body []byte
		if r.URL.Path != "/grpc" {
			body, _ = io.ReadAll(r.Body)
		}
		json.NewEncoder(seen).Encode(map[string]any{
			"host": r.Host, "line": r.Method + " " + r.RequestURI, "version": r.ProtoMajor,
			"headers": r.Header, "body": string(body), "trailers": r.Trailer, "from": r.RemoteAddr,
		})
		answer(w, r)
	})
	for port, name := range map[string]string{"80": "", "443": "server", "8443": "server", "9443": "impostor"} {
		listener, err := net.Listen("tcp", ":"+port)
		if err != nil {
			log.Fatal(err)
		}
		server := &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)}
		if port == "8443" {
			server.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){}
		}
		if name == "" {
			go server.Serve(listener)
		} else {
			go server.ServeTLS(listener, name+".pem", name+".key")
		}
	}
	fmt.Println("ready")
	io.Copy(io.Discard, os.Stdin)
}
