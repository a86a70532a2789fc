FROM localhost/base
COPY a.txt /one
COPY a.txt b.txt /several/
COPY src /tree
COPY src/ /tree/nested/again/
COPY *.txt /glob/
COPY src/*/deep.? [ab].txt /classes/
COPY ["with space", "/json form/"]
COPY b.txt /one
COPY a.txt /etc
COPY ./src/../run.sh /usr/local/bin/
COPY src/sub /lib/through-a-link/
