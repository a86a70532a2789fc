FROM localhost/base
COPY --chown=ann:ops a.txt /names
COPY --chown=1234:5678 a.txt /numbers
COPY --chown=77 a.txt /number
COPY --chown=ann:ann src /home/ann/src
COPY --chmod=600 run.sh /closed
COPY --chmod=4750 --chown=0:50 run.sh /set-id
COPY --chmod=700 src/sub /tmp/
RUN echo 'bob:x:1001:1001::/home/bob:/bin/sh' >>/etc/passwd && echo 'bob:x:1001:' >>/etc/group
COPY --chown=bob:bob b.txt /home/bob/notes/
