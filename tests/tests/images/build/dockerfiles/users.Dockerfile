FROM localhost/base
WORKDIR /srv
WORKDIR app/../data
RUN pwd >here && chmod 777 .
COPY a.txt relative
COPY b.txt .
USER ann
RUN echo "$(id -un) $(id -gn) $HOME" >anns && touch ~/own
COPY a.txt still-roots
USER 4321:50
RUN echo "$(id -u) $(id -g)" >numbers
USER ann:ops
