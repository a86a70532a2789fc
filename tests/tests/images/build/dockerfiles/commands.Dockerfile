FROM localhost/base
run echo shell form \
    # A comment among continued lines.
    goes on >/continued
RUN ["/bin/touch", "/exec form", "/$HOME"]
RUN ["sh", "-c", "echo \"$HOME $(id -u) $(pwd) $(umask)\" >/whoami"]
CMD echo done
SHELL ["/bin/env", "VIA=shell", "/bin/sh", "-ec"]
RUN echo $VIA >/via
RUN mkdir /workspace /run/service && chown ann /run/service && echo kept >/tmp/file && mkfifo /fifo
RUN echo linked >/first && ln /first /second && chmod 2755 /first
