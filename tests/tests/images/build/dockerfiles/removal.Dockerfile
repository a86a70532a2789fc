FROM localhost/base
COPY src /old
COPY src /replaced
COPY a.txt b.txt /files/
RUN rm -r /old /bin/vi && rm -r /replaced && mkdir /replaced && echo new >/replaced/only
RUN rm /files/a.txt && mkdir /files/a.txt && mv /files/b.txt /files/a.txt/moved
RUN mv /files /renamed && rm -r /home/ann && ln -s /tmp /home/ann
COPY a.txt /old/back
