# shellcheck shell=sh
# The image of code-interpreter-v1: E2B's data stack, fonts, R and Java.

apt_install default-jdk-headless fontconfig fonts-noto-cjk fonts-noto-color-emoji fonts-symbola r-base-core

# The stack lies behind pip's own folder, with empty lists of files. So an upgrade goes in front of it, and takes
# nothing away from an interpreter that has the old version half loaded.
stack=/usr/lib/coppice/python
pip_install code-interpreter.lock --no-compile --target $stack
mv $stack/bin/* /usr/local/bin
rmdir $stack/bin
for list in "$stack"/*.dist-info/RECORD; do : >"$list"; done
echo "import site; site.addsitedir('$stack')" >"$(python3 -c 'import site; print(site.getsitepackages()[0])')/coppice.pth"
echo "compiling them"
python3 -m compileall -qq -j 0 -x '/tests?/' $stack

# matplotlib takes each glyph from the first of these that has it. It cannot draw the emoji in colour.
for home in /root /home/user; do
    mkdir -p $home/.config/matplotlib
    echo 'font.family: sans-serif, Noto Sans CJK JP, Symbola' >$home/.config/matplotlib/matplotlibrc
    HOME=$home python3 -c 'import matplotlib.font_manager'
done
chown -R user: /home/user
